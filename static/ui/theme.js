// Pages outside the two sites load no Alpine, so they read the theme that Unfold stored themselves.
{
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = () => {
    const theme = JSON.parse(localStorage.getItem("adminTheme")) ?? "auto";
    document.documentElement.classList.toggle("dark", theme === "dark" || (theme === "auto" && system.matches));
  };
  system.addEventListener("change", apply);
  apply();
}
