// The matrix is one stop for Tab, and arrow keys move within it.
document.addEventListener("DOMContentLoaded", () => {
  const table = document.querySelector(".tp-matrix table");
  if (!table) return;
  const grid = [...table.rows].map((row) => [...row.cells].map((cell) => cell.querySelector("input, button")));
  const controls = grid.flat().filter(Boolean);
  const locate = (control) => [control.closest("tr").rowIndex, control.closest("td, th").cellIndex];
  const stopAt = (chosen) => controls.forEach((control) => (control.tabIndex = control === chosen ? 0 : -1));
  const moves = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

  // Every other permission needs View, which is each row's first box.
  const set = (box, checked) => {
    const [view, ...others] = grid[locate(box)[0]].slice(1);
    box.checked = checked;
    if (checked) view.checked = true;
    else if (box === view) others.forEach((other) => (other.checked = false));
  };

  stopAt(grid[1][1]);
  table.addEventListener("focusin", ({ target }) => stopAt(target));
  table.addEventListener("change", ({ target }) => set(target, target.checked));
  table.addEventListener("click", ({ target }) => {
    if (!target.matches("button")) return;
    const [row, column] = locate(target);
    const boxes = row ? grid[row].slice(1) : grid.slice(1).map((cells) => cells[column]);
    const checked = !boxes.every((box) => box.checked);
    boxes.forEach((box) => set(box, checked));
  });
  table.addEventListener("keydown", (event) => {
    const move = moves[event.key];
    if (!move || event.altKey) return;
    event.preventDefault();
    const [row, column] = locate(event.target);
    grid[row + move[0]]?.[column + move[1]]?.focus();
  });
});
