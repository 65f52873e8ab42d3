// Fetches the screens with the token, keeps the current one up to date, and asks before each change.
// The server makes and escapes all HTML. This script only ever writes text.
'use strict';

const REFRESH_MS = 2000;
const TIMEOUT_MS = 15000;
const MESSAGE_MS = 8000;
const SCREENS = ['overview', 'key', 'changes'];

const ACTIONS = {
  block: { verb: 'Block', time: '1h', text: 'Every request of this key is refused, on every instance.' },
  unblock: { verb: 'Unblock', text: 'The block is lifted. What the key has used still counts.' },
  reset: { verb: 'Reset', text: 'The key’s usage is forgotten and its block is lifted. An invoice keeps what was spent.' },
  override: { verb: 'Override', rate: true, time: '', text: 'The key gets this rate on every instance.' },
  'clear-override': { verb: 'Clear override', text: 'The key gets its usual rate again.' },
};

const element = (id) => document.getElementById(id);
const [main, dialog, signIn] = ['screen', 'dialog', 'sign-in'].map(element);

// The address of the screen that is shown, and its HTML.
let shown = { address: null, html: '' };
let latestRefresh = 0;
let refreshTimer;
let messageTimer;

// Calls the console. It fails with an error whose `status` is 0 if there was no answer.
async function call(path, body) {
  const options = { headers: { authorization: `Bearer ${sessionStorage.token}` }, signal: AbortSignal.timeout(TIMEOUT_MS) };
  if (body) Object.assign(options, { method: 'POST', body: JSON.stringify(body) });
  const response = await fetch(path, options).catch(() => null);
  if (response?.ok) return response;
  const answer = await response?.json().catch(() => null);
  throw Object.assign(new Error(answer?.error ?? 'The console does not answer.'), { status: answer ? response.status : 0 });
}

// A URL can bring the token after `#`, which a browser never sends. It leaves the address bar at once.
function takeToken() {
  if (!location.hash.startsWith('#token=')) return;
  sessionStorage.token = location.hash.slice('#token='.length);
  history.replaceState(null, '', '#/overview');
}

function currentAddress() {
  const address = location.hash.slice(2);
  return SCREENS.includes(address.split('?')[0]) ? address : 'overview';
}

async function refresh() {
  clearTimeout(refreshTimer);
  if (!sessionStorage.token) return askForToken('');
  const address = currentAddress();
  const number = ++latestRefresh;
  main.classList.toggle('loading', address !== shown.address);
  const result = await call(`screens/${address}`).then((response) => response.text()).catch((error) => error);
  if (number !== latestRefresh) return;
  if (result.status === 401) return askForToken('That token is wrong, or has been replaced.');

  main.hidden = false;
  signIn.hidden = true;
  main.classList.remove('loading');
  if (result instanceof Error) showFailure(address, result);
  else showScreen(address, result);
  if (!document.hidden) refreshTimer = setTimeout(refresh, REFRESH_MS);
}

function showScreen(address, html) {
  setConnection('live', 'Live', '');
  const isSameScreen = address === shown.address;
  const isBusy = dialog.open || !getSelection().isCollapsed;
  if (isSameScreen && (html === shown.html || isBusy)) return;

  // The new elements replace the old ones, so the focus goes to the one that does the same.
  const identity = (control) => JSON.stringify([control.hash, control.dataset]);
  const focused = main.contains(document.activeElement) && identity(document.activeElement);
  main.innerHTML = html;
  shown = { address, html };
  const successor = [...main.querySelectorAll('a, button')].find((control) => identity(control) === focused);
  if (focused) (successor ?? main).focus({ preventScroll: true });
  for (const link of document.querySelectorAll('header nav a')) {
    link.ariaCurrent = address.startsWith(link.hash.slice(2)) ? 'page' : null;
  }
}

function showFailure(address, error) {
  const hasOldFigures = address === shown.address && shown.html !== '';
  const ending = `${hasOldFigures ? 'These figures are from before that. ' : ''}This page keeps trying.`;
  if (error.status === 503) {
    setConnection('failed', 'Redis is away', `Redis is away, so each instance follows its failure policy. ${ending} Cause: ${error.message}`);
  } else if (error.status === 0) {
    setConnection('failed', 'Offline', `${error.message} ${ending}`);
  } else {
    setConnection('failed', 'Failed', `This screen cannot be shown: ${error.message}`);
  }
  if (!hasOldFigures) {
    shown = { address, html: '' };
    main.replaceChildren();
  }
}

function setConnection(state, label, problem) {
  Object.assign(element('connection'), { className: `connection ${state}`, textContent: label });
  const banner = element('banner');
  // A screen reader would read the alert again each time that it was written.
  if (banner.textContent !== problem) banner.textContent = problem;
  banner.hidden = !problem;
  main.classList.toggle('stale', state === 'failed');
}

function showMessage(...content) {
  const message = element('message');
  message.replaceChildren(...content);
  message.hidden = false;
  clearTimeout(messageTimer);
  messageTimer = setTimeout(() => (message.hidden = true), MESSAGE_MS);
}

function askForToken(problem) {
  delete sessionStorage.token;
  setConnection('', 'Signed out', '');
  main.replaceChildren();
  shown = { address: null, html: '' };
  main.hidden = true;
  signIn.hidden = false;
  signIn.querySelector('.problem').textContent = problem;
  signIn.elements.token.focus();
}

// Opens the dialog for a button's action.
function ask({ action, limit, key, shown: keyText }) {
  const { verb, text, rate, time } = ACTIONS[action];
  const form = dialog.querySelector('form');
  const problem = form.querySelector('.problem');
  const confirm = element('dialog-confirm');
  element('dialog-title').textContent = `${verb} under ${limit === undefined ? 'every limit' : `“${limit}”`}?`;
  element('dialog-key').textContent = keyText;
  element('dialog-text').textContent = text;
  element('dialog-rate').hidden = !rate;
  element('dialog-time').hidden = time === undefined;
  Object.assign(form.elements.rate, { value: '', required: Boolean(rate) });
  Object.assign(form.elements.for, { value: time ?? '', required: Boolean(time), placeholder: time || 'until it is cleared' });
  confirm.textContent = verb;
  problem.textContent = '';

  form.onsubmit = async (event) => {
    event.preventDefault();
    const typed = (name) => form.elements[name].value.trim() || undefined;
    confirm.disabled = true;
    try {
      const response = await call(`api/${action}`, { limit, key, stored: true, rate: typed('rate'), for: typed('for') });
      const { changes, notes } = await response.json();
      dialog.close();
      showMessage([...changes, ...notes].join('\n'));
      refresh();
    } catch (error) {
      problem.textContent = error.message;
    }
    confirm.disabled = false;
  };
  dialog.showModal();
}

// The value can be a secret, so it goes in a body, and only the key's stored form goes in the address.
async function search(form) {
  try {
    const keys = await (await call('api/find', { value: form.elements.value.value })).json();
    if (keys.length === 0) return showMessage('No limit in the rules file can have this key.');
    form.reset();
    location.hash = `#/key?key=${encodeURIComponent(keys[0])}`;
    if (keys.length > 1) showMessage(`This value can also be ${keys.slice(1).join(' or ')}. Search for that to see it.`);
  } catch (error) {
    showMessage(error.message);
  }
}

function onSubmit(form, handle) {
  form.addEventListener('submit', (event) => {
    event.preventDefault();
    handle(form);
  });
}

onSubmit(element('search'), search);
onSubmit(signIn, (form) => {
  sessionStorage.token = form.elements.token.value.trim();
  form.reset();
  refresh();
});
main.addEventListener('click', ({ target }) => target.dataset.action && ask(target.dataset));
element('dialog-cancel').addEventListener('click', () => dialog.close());
document.addEventListener('visibilitychange', refresh);
addEventListener('hashchange', () => {
  takeToken();
  refresh();
});
takeToken();
refresh();
