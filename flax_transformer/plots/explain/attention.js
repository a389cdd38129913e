// One head's weights, and the arithmetic that made the chosen weight.
function attentionView(stage, state) {
  const [scores, weights, mask] = ["scores", "weights", "mask"].map((name) => unpack(stage.attention[name]));
  const rows = rowLabels(stage);
  const columns = stage.path.includes("cross") ? labels.source : rows;
  const query = chosenRow(stage, state);
  const head = state.head ?? argmax(weights.map((each) => Math.max(...each[query])));
  const key = state.key ?? argmax(weights[head][query]);
  const choose = (changes) => update({ head, query, key, ...changes });

  const cell = (weight, q, k) => el(`td${mask[q][k] ? "" : ".masked"}${q === query && k === key ? ".chosen" : ""}`, {
    style: `background-color: ${colour(1.3 * weight ** 0.75)}`,
    title: fixed(weight),
    onclick: () => {
      choose({ query: q, key: k });
      reveal(".arithmetic h4");
    },
  });
  const writes = (q) => rows === labels.read && text("small", " → ", token(labels.written[q]));
  const map = table(["", ...columns.map(token)], weights[head].map((row, q) =>
    [text(q === query ? "mark" : "span", token(rows[q]), writes(q)), ...row.map((weight, k) => cell(weight, q, k))]));
  map.classList.add("map");

  const width = stage.tensors.query.shape[1] / weights.length;
  const ofHead = (name, row) => unpack(stage.tensors[name])[row].slice(head * width, (head + 1) * width);
  const vectors = { query: ofHead("query", query), key: ofHead("key", key) };
  vectors.product = vectors.query.map((value, i) => value * vectors.key[i]);
  const [dot, score] = [sum(vectors.product), scores[head][query][key]];
  const bias = stage.attention.bias ? `add ${fixed(unpack(stage.attention.bias)[head][query][key], 2)} for the key's distance, ` : "";
  const numbers = Object.entries(vectors).map(([name, values]) =>
    [name, ...values.map((value) => el("td", { style: `background: ${colour((0.7 * value) / largest(values))}` }, fixed(value, 2)))]);
  const softmax = columns.map((label, k) => [
    text(k === key ? "mark" : "span", token(label)),
    mask[query][k] ? fixed(scores[head][query][k], 2) : "masked",
    bar(weights[head][query][k]),
  ]);
  return [
    text("div.controls",
      select("Head", weights.map((_, i) => `${i + 1}`), head, (i) => choose({ head: i, key: null })),
      select("Query", rows, query, (i) => choose({ query: i, key: null })),
      select("Key", columns, key, (i) => choose({ key: i }))),
    text("p.hint", "Each row is a query, and shares out its attention among the keys. Choose a cell to see how its weight was made.",
      rows === labels.read && " An arrow gives the token that the row goes on to write."),
    text("div.weights", map, text("div.arithmetic",
      text("h4", "How much ", token(rows[query]), " attends to ", token(columns[key])),
      text("ol",
        text("li", `Multiply the query and the key, which have ${width} numbers each.`, text("div.vectors", table([], numbers))),
        text("li", "The products add up to ", text("b", fixed(dot, 2)), "."),
        text("li", `Divide by √${width}, ${bias}and the score is `, text("b", fixed(score, 2)), "."),
        text("li", mask[query][key] ? "The mask lets this query see this key." : "The mask hides this key, so its score counts as −∞."),
        text("li", "Softmax divides exp(score) by its sum over the keys: the weight is ", text("b.weight", percent(weights[head][query][key])), ".",
          table(["Key", "Score", "Weight"], softmax))))),
  ];
}
