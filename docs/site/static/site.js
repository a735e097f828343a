// What a static page cannot know or do by itself: its own address, and showing a picture at full size.
const ROOT = new URL("..", document.currentScript.src).href;
const addressed = (text) => text.replaceAll("https://this-site/", ROOT);

async function saveForColab(event) {
  event.preventDefault();
  const link = event.currentTarget;
  const read = async (url) => (await fetch(url)).json();
  const [lesson, setUp] = await Promise.all([read(link.href), read(`${ROOT}downloads/set-up.json`)]);
  lesson.cells.unshift({ ...setUp, source: addressed(setUp.source) });
  const href = URL.createObjectURL(new Blob([JSON.stringify(lesson)], { type: "application/x-ipynb+json" }));
  Object.assign(document.createElement("a"), { href, download: link.href.split("/").pop() }).click();
}

function enlarge(picture) {
  const dialog = Object.assign(document.body.appendChild(document.createElement("dialog")), { className: "enlarged" });
  dialog.appendChild(document.createElement("button")).textContent = "Close";
  const width = Math.min(picture.naturalWidth, 900); // some are drawn for a dense screen
  Object.assign(dialog.appendChild(new Image(width)), { src: picture.src, alt: picture.alt });
  dialog.onclick = () => dialog.close();
  dialog.onclose = () => dialog.remove();
  dialog.showModal();
}

addEventListener("DOMContentLoaded", () => {
  for (const code of document.querySelectorAll(".from-this-site pre")) code.textContent = addressed(code.textContent);
  for (const link of document.querySelectorAll("a.for-colab")) link.onclick = saveForColab;
  for (const picture of document.querySelectorAll("article img")) {
    Object.assign(picture, { tabIndex: 0, title: "Open at full size" });
    picture.onclick = (event) => (event.preventDefault(), enlarge(picture));
    picture.onkeydown = (event) => event.key === "Enter" && picture.onclick(event);
  }
});
