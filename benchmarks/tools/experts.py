"""Each tool environment's expert and random player, on 50 held-out tasks."""

from worldloop import evaluate

FAULTS = {"error": 0.2, "pagination": 0.2, "incomplete": 0.2, "batch": 0.2}
ROWS = {
    **{f"`{name}`": (name, {}) for name in ("mcp", "swe", "search", "web")},
    "`mcp`, with faults": ("perturbed", {"faults": FAULTS}),
}

if __name__ == "__main__":
    print("| Environment | `expert` | Its turns | `random` |\n|---|---|---|---|")
    for label, (name, options) in ROWS.items():
        expert, chance = (evaluate(name, one, options=options, episodes=50).scores for one in ("expert", "random"))
        assert expert.episodes == 50 and not expert.errors
        print(
            f"| {label} | {expert.success_rate:.2f} | {expert.mean_turns:.1f} | {chance.success_rate:.2f} |", flush=True
        )
