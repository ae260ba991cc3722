const keyInLink = () => new URLSearchParams(location.hash.slice(1)).get("key");

// key is the link's, until the server has answered it.
let key = keyInLink();
let keyRefused = false;
if (key) history.replaceState(null, "", location.pathname);

// Pasting the link into a tab that shows the page already does not load it again.
addEventListener("hashchange", () => keyInLink() && location.reload());

const ask = (options) => fetch("session", { signal: AbortSignal.timeout(10_000), ...options });

// signIn trades the key for a cookie that scripts cannot read.
async function signIn() {
  // A header cannot hold every character that a mangled link can.
  const response = await ask({ method: "POST", headers: { Authorization: `Bearer ${encodeURIComponent(key)}` } });
  keyRefused = response.status === 401;
  if (response.ok || keyRefused) key = null;
}

// checkSession returns {server}, the id of the server that has admitted this browser; or
// {signedOut, keyRefused}; or {} if there was no answer.
export async function checkSession() {
  try {
    if (key) await signIn();
    const response = await ask();
    if (response.status === 401) return { signedOut: true, keyRefused };
    if (!response.ok) return {};
    keyRefused = false;
    return { server: await response.text() };
  } catch {
    return {};
  }
}
