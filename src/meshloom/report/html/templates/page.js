// Shows the detail of what is pointed at or has the focus, moves the focus with the arrow keys, and opens layers.
for (const root of document.querySelectorAll(".meshloom:not([data-ready])")) {
  root.dataset.ready = "";
  const show = ({ target }) => {
    const title = target.matches("svg > [tabindex]") && target.querySelector("title");
    if (title) target.closest("figure").querySelector("output").textContent = title.textContent;
  };
  root.addEventListener("focusin", show);
  root.addEventListener("pointerover", show);
  root.addEventListener("keydown", (event) => {
    const { target, key } = event;
    if (!target.matches("svg > [tabindex]")) return;
    const all = [...target.parentNode.querySelectorAll("[tabindex]")], at = all.indexOf(target);
    const to = { ArrowRight: at + 1, ArrowDown: at + 1, ArrowLeft: at - 1, ArrowUp: at - 1, Home: 0, End: -1 }[key];
    if (to === undefined) return;
    event.preventDefault();
    const next = all.at(to % all.length);
    all.forEach((each) => { each.tabIndex = each === next ? 0 : -1; });
    next.focus();
  });
  root.addEventListener("click", ({ target }) => {
    if (!target.matches("button[data-opens]")) return;
    const layer = target.closest("section").querySelectorAll("details.layer")[target.dataset.opens];
    layer.open = true;
    layer.querySelector("summary").focus({ preventScroll: true });
    layer.scrollIntoView();
  });
}
