"""How open pages update. The browser's half is static/ui/live.js."""
