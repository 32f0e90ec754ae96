"use strict";

const THEME_KEY = "eventsink-theme";

function toggleTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
  withStorage((storage) => storage.setItem(THEME_KEY, dataset.theme));
}

function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null; // a sandboxed preview, or a browser that blocks cookies, has no storage
  }
}

const savedTheme = withStorage((storage) => storage.getItem(THEME_KEY));
if (savedTheme) document.documentElement.dataset.theme = savedTheme;

