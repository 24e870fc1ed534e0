// Numbers for people, as `ringlet status` writes them.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), UNITS.length - 1);
  const value = count / 1024 ** power;
  return `${value.toFixed(power === 0 || value >= 100 ? 0 : 1)} ${UNITS[power]}`;
}

export const short = (value) => value.toFixed(value >= 10 ? 0 : 1);
export const milliseconds = (value) => `${short(value)} ms`;
export const percent = (share) => `${Math.round(100 * share)}%`;
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const speed = (tokensPerSecond) => `${short(tokensPerSecond)} tokens/s`;
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const withoutByteCounts = (message) => message.replaceAll(/ \(\d+ bytes\)/g, "");
export const dotted = (...facts) => facts.filter(Boolean).join(" · ");
export const layers = ({ start, end }) => (end - start === 1 ? `layer ${start}` : `layers ${start}–${end - 1}`);

/** A model's name without its owner's. */
export const stem = (name) => name.split("/").pop();

/** The stem, unless another of `names` has the same. */
export const distinct = (name, names) => (names.filter((each) => stem(each) === stem(name)).length > 1 ? name : stem(name));

/** At most `length` characters. The middle goes, since names of a kind differ at their ends. */
export function clip(text, length) {
  const characters = [...text];
  if (characters.length > length) characters.splice(Math.floor(length / 2), characters.length - length + 1, "…");
  return characters.join("");
}

/** The time of day if the date is today's, and otherwise the day. */
export function moment(date) {
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString([], { hourCycle: "h23" }) : date.toLocaleDateString([], { month: "short", day: "numeric" });
}
