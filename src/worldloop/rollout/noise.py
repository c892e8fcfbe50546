"""NoisyRollout: half of each group is sampled on noised images, and is trained on with the clean ones."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from worldloop.clips import Video
from worldloop.episode import Episode, Media, Message, Observation, TokenTrace, image_digest


@dataclass(frozen=True)
class NoiseSchedule:
    """For a stage of `steps` steps, which begins at the run's step `start`."""

    strength: int
    slope: float
    midpoint: int
    start: int
    steps: int

    def at(self, step: int) -> int:
        """floor(k0 (1 - sigmoid(slope (t - midpoint) / T))), for the stage's step t."""
        rise = self.slope * (step - self.start - self.midpoint) / self.steps
        return math.floor(self.strength * (1 - math.tanh(rise / 2)) / 2)


def signal_share(strength: int) -> float:
    """The diffusion's alpha-bar at that step, of 1,000."""
    betas = 1e-5 + (5e-3 - 1e-5) / (1 + np.exp(-np.linspace(-6, 6, 1000)))
    return float(np.prod(1 - betas[: strength + 1]))


@dataclass
class EpisodeNoise:
    """The noise of one episode. An image or a video gets the same noise at each turn that shows it."""

    strength: int
    seed: int
    _noised: dict[int, Media] = field(default_factory=dict)
    _clean: dict[int, Media] = field(default_factory=dict)

    def added(self, message: Message) -> Message:
        parts = (
            self._noised_copy(one) if isinstance(one, Image.Image | Video) else one for one in message.content.parts
        )
        return replace(message, content=Observation(*parts))

    def removed(self, episode: Episode) -> Episode:
        """The episode with the clean images in its contexts."""
        turns = tuple(
            replace(turn, reply=replace(turn.reply, trace=self._cleaned(turn.reply.trace))) for turn in episode.turns
        )
        return replace(episode, turns=turns, lookahead=self._cleaned(episode.lookahead), noised=bool(self._clean))

    def _noised_copy(self, seen: Image.Image | Video) -> Media:
        if (digest := image_digest(seen)) not in self._noised:
            share, generator = signal_share(self.strength), np.random.default_rng([self.seed, digest])

            def noised(image: Image.Image) -> Image.Image:
                pixels = np.asarray(image) / 255
                mixed = math.sqrt(share) * pixels + math.sqrt(1 - share) * generator.standard_normal(pixels.shape)
                return Image.fromarray((255 * mixed.clip(0, 1)).round().astype(np.uint8))

            self._noised[digest] = (
                seen.with_frames(map(noised, seen.frames)) if isinstance(seen, Video) else noised(seen)
            )
            self._clean[image_digest(self._noised[digest])] = seen
        return self._noised[digest]

    def _cleaned(self, trace: TokenTrace | None) -> TokenTrace | None:
        """The sampler's values saw the noise, and so are left for the learner to compute."""
        if trace is None:
            return None
        images = [self._clean.get(span.digest, span.image) for span in trace.context.image_spans]
        spans = zip(trace.context.image_spans, images, strict=True)
        clean = tuple(replace(span, image=image, digest=image_digest(image)) for span, image in spans)
        return replace(trace, context=replace(trace.context, image_spans=clean), values=())
