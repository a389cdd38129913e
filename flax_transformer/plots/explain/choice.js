// The sentence, and why the chosen token of its translation was written.
const probability = (choice, logit, t = facts.temperatures.indexOf(1)) =>
  Math.exp(logit / facts.temperatures[t] - choice.totals[t]);
const writtenAt = (step, listed) => listed.find(({ id }) => id === facts.ids.written[step]);
const nameAt = (step, id) => token(id === facts.ids.written[step] ? labels.written[step] : names[id]);
const disagrees = (step) => writtenAt(step, facts.choices[step].logits).rank > 1;

// What `translate` did to the text before it searched.
function preparation() {
  const notes = [
    facts.sentences > 1 && `The text is translated as ${facts.sentences} sentences, and this is the first. To follow another, give it alone. `,
    facts.rewritten && "The model read the text in another form: capitals and quotes follow its corpus, and what must be copied is set aside or replaced by {0}, {1} and so on.",
  ];
  return notes.some(Boolean) ? text("p.note", notes) : "";
}

function sentenceView({ step }) {
  const norms = facts.choices[step].gradient_norms;
  const source = labels.source.map((label, i) =>
    el("span.chip", { style: `background: ${colour((0.7 * norms[i]) / largest(norms))}` }, token(label)));
  const written = labels.written.map((label, i) => {
    const choice = facts.choices[i];
    const chance = percent(probability(choice, writtenAt(i, choice.logits).value));
    return button(disagrees(i) ? "chip.disputed" : "chip", i === step, () => chooseStep(i), token(label), text("small", chance));
  });
  const given = facts.target !== null;
  return [
    text("p.translated", text("bdi", facts.text), " → ", text("bdi", facts.translation)),
    given ? "" : preparation(),
    text("div.sentence",
      text("span", "Source"), el("div.chips", { dir: "auto" }, source),
      text("span", given ? "Your target" : "Translation"), el("div.chips.written", { dir: "auto" }, written)),
    text("p.hint", `Choose a token of the ${given ? "target" : "translation"}. The source is shaded by how much it mattered to that token. `,
      labels.written.some((label) => / 1\/\d+$/.test(label)) && "A rare character takes several tokens, numbered 1/2, 2/2. ",
      labels.written.some((_, i) => disagrees(i)) && "Orange marks where the model preferred another token."),
  ];
}

function choiceView(state) {
  const { step } = state;
  const choice = facts.choices[step];
  const [best, own] = [choice.logits[0], writtenAt(step, choice.logits)];
  const chance = (each) => percent(probability(choice, each.value));
  const shares = choice.gradient_norms.map((norm) => norm / (sum(choice.gradient_norms) || 1));
  const order = shares.map((_, i) => i).sort((a, b) => shares[b] - shares[a]);
  const layers = choice.layers.map((listed, i) =>
    [i + 1, nameAt(step, listed[0].id), percent(listed[0].value), bar(writtenAt(step, listed).value)]);
  const rivalsHint = ["A logit is a token's raw score, and the probabilities are softmax(logits / temperature). The search uses a temperature of 1.",
    choice.logits.some(({ id }) => id !== own.id && /\\x/.test(names[id])) && " A name such as \\xe6 is a byte, which is part of a character."];
  const card = (title, hint, ...parts) => text("div.card", text("h3", title), parts, text("p.hint", hint));
  return [
    text("h2", "Why ", token(labels.written[step]), "?"),
    text("p.answer", `The model gave it ${chance(own)}, `,
      own === best
        ? ["ahead of ", token(names[choice.logits[1].id]), ` with ${chance(choice.logits[1])}. `]
        : [`in place ${own.rank}, and preferred `, token(names[best.id]), ` with ${chance(best)}. `],
      own !== best && facts.target === null &&
        (step === 0 && own.id === facts.forced ? "The search must begin with it. " : "The search looks for the best whole sentence, and not for each best token. "),
      own !== best && facts.target === null && facts.no_repeat > 0 && `It also writes no run of ${facts.no_repeat} tokens twice. `,
      "The source token that mattered most was ", token(labels.source[order[0]]), "."),
    text("div.three",
      card("The likeliest tokens", rivalsHint, rivals(state, choice, own)),
      card("Each decoder layer's guess", "Each layer's output is sent straight to the logits, as if it were the last. An early layer often still names the token that it read.",
        table(["Layer", "Best guess", "Its chance", ["Chance of ", token(labels.written[step])]], layers)),
      card("The source tokens that mattered", "Each one's share of the gradient of this token's log-probability, by its norm at the embeddings.",
        table(["Token", "Share"], order.slice(0, 6).map((i) => [token(labels.source[i]), bar(shares[i])])))),
  ];
}

function rivals(state, choice, own) {
  const [list, shown] = [text("div.rivals"), text("output")];
  const draw = (t) => {
    state.temperature = t;
    shown.value = facts.temperatures[t].toFixed(1);
    const chances = choice.logits.map((each) => probability(choice, each.value, t));
    const rows = choice.logits.map((each, i) =>
      [each.rank, text(each === own ? "mark" : "span", nameAt(state.step, each.id)), fixed(each.value, 2), bar(chances[i])]);
    const rest = ["", text("small", "all others"), "", bar(Math.max(0, 1 - sum(chances)))];
    list.replaceChildren(table(["Rank", "Token", "Logit", "Probability"], [...rows, rest]));
  };
  const slider = el("input", { type: "range", max: facts.temperatures.length - 1, value: state.temperature });
  slider.oninput = () => draw(+slider.value);
  draw(state.temperature);
  return [list, text("label", "Temperature", slider, shown)];
}
