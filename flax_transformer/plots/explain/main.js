// What the reader has chosen. A null stands for whichever is largest.
const state = {
  step: facts.target === null ? 0 : Math.max(0, labels.written.findIndex((_, step) => disagrees(step))),
  temperature: facts.temperatures.indexOf(1),
  stage: stages.findLast((stage) => stage.path.endsWith("cross_attention")),
  head: null,
  query: null,
  key: null,
};
const chooseStep = (step) => step in labels.written && update({ step, query: null, key: null });
const [header, sentence, choice, model] = ["header", "section.why", "section", "section.model"].map((name) => text(name));

// The header stays on the screen, so that any section can be watched while the token changes.
function headerView({ step }) {
  const move = (by, arrow, ariaLabel) =>
    el("button", { onclick: () => chooseStep(step + by), ariaDisabled: !(step + by in labels.written), ariaLabel }, arrow);
  const link = (title) => el("button.link", { onclick: () => jumpTo(`.${title.toLowerCase()}`, "start") }, title);
  return [
    text("div.stepper", move(-1, "‹", "Previous token"), token(labels.written[step]), move(1, "›", "Next token")),
    text("nav", ["Why", "Model", "Search"].map(link)),
  ];
}

// Drawing again replaces the elements, so the focus and the scrolling are restored by position.
function update(changes) {
  Object.assign(state, changes);
  const all = (selector) => [...document.querySelectorAll(selector)];
  const focused = all("button, select").indexOf(document.activeElement);
  const scrolled = all(".diagram, .map").map(({ scrollLeft, scrollTop }) => [scrollLeft, scrollTop]);
  if ("step" in changes) {
    header.replaceChildren(...headerView(state));
    sentence.replaceChildren(...sentenceView(state));
    choice.replaceChildren(...choiceView(state));
  }
  model.replaceChildren(...modelView(state));
  all("button, select")[focused]?.focus({ preventScroll: true });
  all(".diagram, .map").forEach((element, i) => element.scrollTo(...(scrolled[i] ?? [0, 0])));
  drawArrows();
}

document.querySelector("main").append(header, sentence, choice, model, text("section.search", beamView()));
update(state);
addEventListener("resize", drawArrows);
