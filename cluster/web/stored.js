// What the page remembers. A browser may forbid storage, and the page then only forgets.

export const keyOf = (name) => `ringlet.1.${name}`;

export function recall(name) {
  try {
    return sessionStorage.getItem(keyOf(name)) ?? localStorage.getItem(keyOf(name));
  } catch {
    return null;
  }
}

/** Unless it is `lasting`, the value goes when the tab closes. */
export function remember(name, value, lasting) {
  try {
    (lasting ? sessionStorage : localStorage).removeItem(keyOf(name));
    (lasting ? localStorage : sessionStorage).setItem(keyOf(name), value);
  } catch {}
}
