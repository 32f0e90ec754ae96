"use strict";

// The server draws days and times in the zone of this cookie, so the first page of a new zone is asked for again.
{
  const cookie = `eventsink-zone=${Intl.DateTimeFormat().resolvedOptions().timeZone}`;
  const isSet = () => document.cookie.split("; ").includes(cookie);
  if (!isSet()) {
    document.cookie = `${cookie}; path=/; max-age=31536000; samesite=lax`;
    if (isSet()) location.reload();
  }
}
