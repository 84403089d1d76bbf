// The address holds all of the page's state, so Back, reloading and a copied link all work.

const route = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const address = (state) => `#${new URLSearchParams(Object.entries(state).filter(([, v]) => v != null && v !== ""))}`;
const link = (view, state = {}) => address({ view, phase: route().phase, ...state });
const remember = (changes) => history.replaceState(history.state, "", address({ ...route(), ...changes }));
