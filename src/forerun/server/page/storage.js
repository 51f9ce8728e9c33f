// Versioned records in the browser's storage, which may be damaged, full or forbidden. Nothing here throws.

const PREFIX = "forerun.";
const VERSION = 1;

/** Null for a record that is absent, damaged or of another version. Such a record is left as it is. */
export function read(name, area = "localStorage") {
  try {
    const { version, value } = JSON.parse(window[area].getItem(PREFIX + name));
    return version === VERSION ? (value ?? null) : null;
  } catch {
    return null;
  }
}

/** Returns whether it was stored. Null removes the record. */
export function write(name, value, area = "localStorage") {
  try {
    if (value === null) window[area].removeItem(PREFIX + name);
    else window[area].setItem(PREFIX + name, JSON.stringify({ version: VERSION, value }));
    return true;
  } catch {
    return false;
  }
}

export function names() {
  try {
    return Object.keys(localStorage).filter((key) => key.startsWith(PREFIX)).map((key) => key.slice(PREFIX.length));
  } catch {
    return [];
  }
}

/** Calls back with the name of each record that another tab changes. */
export function watch(changed) {
  addEventListener("storage", ({ key }) => key?.startsWith(PREFIX) && changed(key.slice(PREFIX.length)));
}
