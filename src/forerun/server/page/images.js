// The images of the message that is being written, and how images look.

import { byId, element, iconButton, notify } from "./dom.js";

const LONGEST_SIDE = 2048; // no model looks closer, and the browser's storage is small
const KEPT_BYTES = 300_000;
const picker = byId("image-files");
let waiting = [];

export const isImage = (url) => typeof url === "string" && url.startsWith("data:image/");
export const hasImages = () => waiting.length > 0;
export const thumbnail = (src) => element("img", { src, alt: "An attached image" });

export function allowImages(allowed) {
  byId("attach").hidden = !allowed;
}

/** Returns their data URLs, and empties the tray. */
export function takeImages() {
  const taken = waiting;
  show([]);
  return taken;
}

function show(urls) {
  waiting = urls;
  const remove = (at) => iconButton("delete", "Remove image", () => show(waiting.toSpliced(at, 1)));
  byId("tray").replaceChildren(...urls.map((url, at) => element("li", {}, [thumbnail(url), remove(at)])));
}

async function add(files) {
  if (byId("attach").hidden) return notify("This model takes no images.");
  notify("");
  for (const file of files) {
    try {
      const url = await dataUrl(file);
      show([...waiting, url]);
    } catch {
      notify(`${file.name} is not an image that the browser can read.`);
    }
  }
}

/** A small file goes as it is. Any other is drawn upright on white, and saved as a JPEG. */
async function dataUrl(file) {
  const image = await createImageBitmap(file);
  if (file.size <= KEPT_BYTES && /^image\/(png|jpeg|webp|gif)$/.test(file.type)) {
    const reader = new FileReader();
    await new Promise((onload, onerror) => Object.assign(reader, { onload, onerror }).readAsDataURL(file));
    return reader.result;
  }
  const scale = Math.min(1, LONGEST_SIDE / Math.max(image.width, image.height));
  const [width, height] = [image.width, image.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(image, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

function receive(event, { files, types }) {
  // A copy from an office program holds a picture of its text too.
  if (!files.length || (event.type === "paste" && types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  add([...files]);
}

byId("attach").onclick = () => picker.click();
picker.onchange = () => {
  add([...picker.files]);
  picker.value = "";
};
byId("prompt").addEventListener("paste", (event) => receive(event, event.clipboardData));
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => receive(event, event.dataTransfer));
