// Returns a function that runs its tasks one after another.
// The server finishes a search that the browser has aborted, so typing would otherwise take a thread for each letter.
export function takeTurns() {
  let last = Promise.resolve();
  return (task) => (last = last.then(task, task));
}
