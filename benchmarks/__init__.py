"""Speed, memory and quality, measured beside peers. docs/performance.md has the method."""
