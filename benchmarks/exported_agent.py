"""Plays FrozenLake's test boards greedily with an exported agent, and compares its moves with those of `eval`."""

import argparse
import json

import worldloop
from worldloop.envs import FrozenLake


def play(agent: worldloop.TrainedAgent, lake: FrozenLake, seed: int) -> list[tuple[tuple[str, ...], str]]:
    """Each turn's moves and reply, by the loop that a user would write."""
    observation, turns = lake.reset(seed), []
    agent.reset()
    for _ in range(lake.max_turns):
        decision, moves, is_over = agent.act(observation), [], False
        for action in decision.actions:
            step = lake.step(action)
            moves.append(action)
            observation, is_over = step.observation, step.terminated or step.truncated
            if is_over or not step.valid:
                break
        turns.append((tuple(moves), decision.text))
        if is_over:
            break
    return turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run on FrozenLake")
    parser.add_argument("export", help="the folder that `worldloop export` wrote for it")
    parser.add_argument("--boards", type=int, default=100)
    options = parser.parse_args()
    lake = FrozenLake(**worldloop.load_recipe(f"{options.run}/recipe.yaml").envs[0].options)
    agent = worldloop.load_agent(options.export, temperature=0)
    result = worldloop.evaluate(
        "frozenlake", options.run, episodes=options.boards, agent={"temperature": 0}, controls=False
    )
    counts = {"boards": len(result.episodes), "moves": 0, "same_moves": 0, "same_replies": 0}
    for episode in result.episodes:
        moves, replies = zip(*play(agent, lake, episode.seed), strict=True)
        counts["moves"] += sum(map(len, moves))
        counts["same_moves"] += moves == tuple(turn.actions for turn in episode.turns)
        counts["same_replies"] += replies == tuple(turn.reply.text for turn in episode.turns)
    print(json.dumps(counts | {"success_rate": result.scores.success_rate}))


if __name__ == "__main__":
    main()
