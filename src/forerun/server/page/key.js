// The API key, and the dialog that asks for it.

import { byId } from "./dom.js";
import { read, write } from "./storage.js";

const dialog = byId("key");
const form = dialog.querySelector("form");
let key = read("key", "sessionStorage")?.key ?? "";

form.onsubmit = (event) => {
  event.preventDefault();
  key = form.elements.key.value.trim();
  write("key", { key }, "sessionStorage");
  dialog.close("given");
};

export const currentKey = () => key;

/** Resolves to whether the user gave one. */
export function askForKey() {
  if (!dialog.open) {
    form.reset();
    form.querySelector(".error").hidden = !key;
    dialog.returnValue = "";
    dialog.showModal();
  }
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "given"), { once: true });
  });
}
