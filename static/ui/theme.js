// Pages outside the two sites load no Alpine, so they read the theme that Unfold stored themselves.
{
  const theme = JSON.parse(localStorage.getItem("adminTheme")) ?? "auto";
  const dark = theme === "dark" || (theme === "auto" && matchMedia("(prefers-color-scheme: dark)").matches);
  document.documentElement.classList.toggle("dark", dark);
}
