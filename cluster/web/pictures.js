// Pictures, which the page holds as `data:` URLs. They are drawn on canvases, so the policy needs to allow no URL.

import { html } from "./dom.js";

const SENT_AS_IT_IS = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MAX_UNCHANGED_BYTES = 400_000;
const MAX_SIDE = 1536; // pixels. Each request repeats the conversation's pictures, and the browser has to store them.
const JPEG_QUALITY = 0.88;
const THUMBNAIL_SIDE = 400;

export const isPicture = (value) => typeof value === "string" && /^data:image\/\w+;base64,/.test(value);

function draw(canvas, bitmap, longestSide) {
  const scale = Math.min(1, longestSide / Math.max(bitmap.width, bitmap.height));
  canvas.width = Math.max(1, Math.round(scale * bitmap.width));
  canvas.height = Math.max(1, Math.round(scale * bitmap.height));
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // as the node fills what is transparent
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas;
}

const dataUrlOf = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });

/** Rejects if the file is no picture that the browser can read. */
export async function readPicture(file) {
  const bitmap = await createImageBitmap(file);
  const isSmall = file.size <= MAX_UNCHANGED_BYTES && Math.max(bitmap.width, bitmap.height) <= 2 * MAX_SIDE;
  if (isSmall && SENT_AS_IT_IS.includes(file.type)) return dataUrlOf(file);
  return draw(html("canvas"), bitmap, MAX_SIDE).toDataURL("image/jpeg", JPEG_QUALITY);
}

async function decode(url) {
  const bytes = Uint8Array.from(atob(url.slice(url.indexOf(",") + 1)), (character) => character.charCodeAt(0));
  return createImageBitmap(new Blob([bytes]));
}

export function thumbnail(url, index) {
  const canvas = html("canvas", { class: "thumbnail", role: "img", "aria-label": `Picture ${index + 1}`, width: 64, height: 64 });
  decode(url).then(
    (bitmap) => draw(canvas, bitmap, THUMBNAIL_SIDE),
    () => (canvas.ariaLabel = "A damaged picture"),
  );
  return canvas;
}
