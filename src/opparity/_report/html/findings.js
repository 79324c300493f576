const findings = all(".finding"), search = one("#finding-search"), unfolded = new Set(), FIRST = 8;
const searchable = new Map(findings.map((finding) => [finding,
  [finding.id, finding.dataset.severity, ...all("summary, .message, dd", finding).map((part) => part.textContent)].join(" ")]));

function filterFindings() {
  const matches = matcher(search.value);
  let total = 0;
  for (const group of all(".group")) {
    const members = all(".finding", group), wanted = members.filter((finding) => matches(searchable.get(finding)));
    const visible = new Set(unfolded.has(group) || wanted.length <= FIRST + 2 ? wanted : wanted.slice(0, FIRST));
    for (const finding of members) finding.hidden = !visible.has(finding);
    group.hidden = !wanted.length;
    Object.assign(one(".more", group), { hidden: visible.size === wanted.length, textContent: `Show all ${wanted.length}` });
    total += wanted.length;
  }
  one("#finding-count").textContent = search.value ? `${total} of ${findings.length}` : "";
}

function reveal(finding) {
  if (finding.hidden) {
    search.value = "";
    unfolded.add(finding.closest(".group"));
    filterFindings();
  }
  finding.open = true;
  finding.scrollIntoView();
  one("summary", finding).focus();
}

async function copy(button, code) {
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    // There is no clipboard over plain HTTP, nor in some CI viewers' frames.
    getSelection().selectAllChildren(code);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected: now copy";
  }
  setTimeout(() => (button.textContent = "Copy"), 2500);
}

function equip(finding, sample, axes) {
  const box = one(".plot", finding), order = one(".order", finding), button = one(".copy", finding);
  if (box) {
    // Where the envelope spans many decades, it is legible only in order of size.
    const allowed = sample.map((point) => point[3]).filter(Boolean);
    order.value = Math.max(...allowed) > 1000 * Math.min(...allowed) ? "size" : "position";
    order.parentElement.hidden = sample.length < 2;
    order.addEventListener("change", keepDrawn(box, (width) => envelopePlot(width, axes[order.value] ?? sample, order.value)));
  }
  if (button) {
    Object.assign(button, { hidden: false, ariaLive: "polite" });
    button.addEventListener("click", () => copy(button, one(".repro code", finding)));
  }
}

function followAddress() {
  const finding = findings.find((finding) => `#${encodeURIComponent(finding.id)}` === location.hash);
  if (finding) reveal(finding);
}

findings.forEach((finding, index) => finding.open
  ? equip(finding, data.samples[index], data.axes[index])
  : finding.addEventListener("toggle", () => equip(finding, data.samples[index], data.axes[index]), { once: true }));
for (const group of all(".group")) {
  one(".more", group).addEventListener("click", () => {
    const next = all(".finding", group).find((finding) => finding.hidden && matcher(search.value)(searchable.get(finding)));
    unfolded.add(group);
    filterFindings();
    one("summary", next).focus();
  });
}
one("#findings .filters").hidden = findings.length < 4;
search.addEventListener("input", filterFindings);
addEventListener("hashchange", followAddress);
filterFindings();
followAddress();

