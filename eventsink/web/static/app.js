"use strict";

// These are the keys and controls of every screen. A transcript has its own meanings for all keys but `s`.
{
  const search = document.getElementById("site-search");
  const focusSearch = () => (search.focus(), search.select());

  function stepRows(step) {
    const rows = [...document.querySelectorAll("[data-row]")];
    const index = rows.indexOf(document.activeElement);
    rows[index < 0 ? 0 : index + step]?.focus();
  }

  const keys = new Map([["s", focusSearch]]);
  if (!document.getElementById("transcript")) {
    keys.set("/", focusSearch).set("t", toggleTheme);
    keys.set("j", () => stepRows(1)).set("k", () => stepRows(-1));
  }

  addEventListener(
    "keydown",
    (event) => {
      const { key, target } = event;
      if (target === search) {
        event.stopPropagation(); // a transcript must not take what is typed here for its keys
        if (key === "Escape") search.blur();
      } else if (keys.has(key) && !target.matches("input, select") && !(event.ctrlKey || event.metaKey || event.altKey)) {
        event.preventDefault();
        keys.get(key)();
      }
    },
    { capture: true },
  );

  addEventListener("click", ({ target }) => {
    if (target.id === "site-theme") toggleTheme();
    if (target.matches(".show-filters")) target.form.classList.toggle("is-open");
  });

  // A date is left alone, since it changes with each digit that is typed.
  addEventListener("change", ({ target }) => target.matches(".filters :is(select, [list])") && target.form.requestSubmit());

  // An address has only the filters that are set.
  addEventListener("formdata", ({ formData }) => {
    const entries = [...formData];
    for (const [name] of entries) formData.delete(name);
    for (const [name, value] of entries) if (value) formData.append(name, value);
  }, { capture: true });

  // Back shows a form as it was drawn, and not as it was left.
  addEventListener("pageshow", () => document.querySelectorAll(".filters").forEach((form) => form.reset()));
}
