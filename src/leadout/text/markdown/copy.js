async function copyText(text, button) {
  // The Clipboard API is missing over plain HTTP, except on localhost.
  const isCopied = await navigator.clipboard?.writeText(text).then(() => true, () => false)
    || copyThroughEvent(text);
  button.dataset.result = isCopied ? "Copied" : "Copy failed";
  setTimeout(() => delete button.dataset.result, 2000);
}

function copyThroughEvent(text) {
  document.oncopy = event => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  const isCopied = document.execCommand("copy");
  document.oncopy = null;
  return isCopied;
}

document.addEventListener("click", ({target}) => {
  if (target.matches(".code > .copy")) copyText(target.nextElementSibling.textContent, target);
});
