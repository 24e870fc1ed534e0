// A button may change its meaning or its place when it is pressed, so a second press right after it is a slip.

const REST_MS = 600;

/** Marks `element` as disabled for a moment. Unlike `disabled`, that leaves the focus where it is. */
export function rest(element) {
  element.ariaDisabled = "true";
  setTimeout(() => element.removeAttribute("aria-disabled"), REST_MS);
}

export const isSlip = (event) => event.detail > 1 || Boolean(event.target.closest("[aria-disabled=true]"));
