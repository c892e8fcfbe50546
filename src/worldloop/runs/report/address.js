// The page's filters live in the part of its address after "#", so that any view of it can be sent as a link.
let address = new URLSearchParams(location.hash.slice(1));
const addressReaders = [];

// A change is a text, a list of texts, or null, which removes the key.
function addressWith(changes) {
  const changed = new URLSearchParams(address);
  for (const [key, value] of Object.entries(changes)) {
    changed.delete(key);
    for (const one of [value ?? []].flat()) changed.append(key, one);
  }
  return changed;
}

// Typing replaces the latest entry of the browser's history, and any other change adds one.
function changeAddress(changes, isTyping = false) {
  address = addressWith(changes);
  try {
    history[isTyping ? "replaceState" : "pushState"](null, "", `#${address}`);
  } catch {
    // A page inside a notebook's frame has no address of its own. Its filters work all the same.
  }
}

// Ties a section's `controls` to the address by their keys, and calls `draw` now and after each change.
// `alongside` gives further changes to make with a control's. Returns a notice of what the page does not have.
function followAddress(section, controls, draw, alongside = () => ({})) {
  const entries = Object.entries(controls).map(([key, control]) => [key, control, control.value]);
  const notice = html("p", { class: "notice bad" });

  function read() {
    const missing = [];
    for (const [key, control, initial] of entries) {
      const wanted = address.get(key) ?? initial;
      if (control.value !== wanted) control.value = wanted;
      if (control.value !== wanted) {
        missing.push(`${key} "${wanted}"`);
        control.value = initial;
      }
    }
    notice.textContent = missing.length ? `The address names the ${missing.join(" and the ")}, which this page does not hold.` : "";
    draw();
  }

  for (const [key, control, initial] of entries) {
    const isTyping = control.type === "search";
    control.addEventListener(isTyping ? "input" : "change", () => {
      changeAddress({ at: section, [key]: control.value === initial ? null : control.value, ...alongside() }, isTyping);
      read();
    });
  }
  addressReaders.push(read);
  read();
  return notice;
}

const scrollToAddress = () => document.getElementById(address.get("at") ?? "")?.scrollIntoView();

addEventListener("hashchange", () => {
  address = new URLSearchParams(location.hash.slice(1));
  for (const read of addressReaders) read();
  scrollToAddress();
});
