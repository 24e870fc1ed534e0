// Keeps the end of a growing log in view, until the reader scrolls up.

const FOLLOW_PIXELS = 24;

/** Returns a function that goes to the end, and follows it again. */
export function followEnd(log) {
  let isFollowing = true;
  let scrolledTo = 0;
  const scroll = () => {
    if (isFollowing) log.scrollTop = log.scrollHeight;
  };
  // Only scrolling up lets go of the end: the text also moves when the window changes size.
  log.addEventListener("scroll", () => {
    if (log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_PIXELS) isFollowing = true;
    else if (log.scrollTop < scrolledTo) isFollowing = false;
    scrolledTo = log.scrollTop;
  });
  new ResizeObserver(scroll).observe(log);
  new MutationObserver(scroll).observe(log, { subtree: true, childList: true, characterData: true, attributeFilter: ["height"] });
  return () => {
    isFollowing = true;
    scroll();
  };
}
