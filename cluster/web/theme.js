// Light or dark: the system's choice, until the user makes one.

import { byId } from "./dom.js";
import { recall, remember } from "./stored.js";

export function startTheme() {
  const button = byId("theme");
  const system = matchMedia("(prefers-color-scheme: dark)");
  let chosen = recall("theme");
  const isDark = () => (chosen === "dark" || chosen === "light" ? chosen === "dark" : system.matches);

  function apply() {
    document.documentElement.dataset.theme = isDark() ? "dark" : "light";
    button.textContent = isDark() ? "Light" : "Dark";
    button.ariaLabel = `${button.textContent} theme`;
  }

  button.addEventListener("click", () => {
    chosen = isDark() === system.matches ? (isDark() ? "light" : "dark") : "system";
    remember("theme", chosen, true);
    apply();
  });
  system.addEventListener("change", apply);
  apply();
}
