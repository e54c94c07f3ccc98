"""Keeps the weights with the best PSNR on the current validation scenes."""

import hashlib
from collections.abc import Callable, Sequence

from stereosr_models.checkpoints import load
from stereosr_models.checkpoints.reading import read_checkpoint
from stereosr_models.checkpoints.writing import save
from stereosr_models.data.scenes import Scene
from stereosr_models.files import atomic_write
from stereosr_models.networks import StereoNetwork
from stereosr_models.training.run_folder import RunFolder


class Best:
    def __init__(self, folder: RunFolder, validation: Sequence[Scene]) -> None:
        self.file = folder.best
        # By content: two sets may agree in their names and file sizes.
        digests = (hashlib.sha256(path.read_bytes()).digest() for scene in validation for path in scene.files())
        self.scenes = hashlib.sha256(b"".join(digests)).hexdigest()[:12]
        self.psnr: float | None = None

    def offer(self, model: StereoNetwork, step: int, psnr: float) -> None:
        if self.psnr is None or psnr > self.psnr:
            self.psnr = psnr
            save(model, self.file, ({"step": step, "psnr": psnr, "validation": self.scenes}, {}))

    def resume(self, model: StereoNetwork, step: int, score: Callable[[StereoNetwork], float]) -> None:
        """After a change of scenes, keeps the former best, and scores all kept weights and `model` anew."""
        if self.file.exists():
            facts = read_checkpoint(self.file).training
            if facts.get("validation") == self.scenes:
                self.psnr = facts["psnr"]
                return
            # Earlier releases did not record the scenes.
            name = f"best-{facts.get('step', 0)}-{facts.get('validation', 'earlier')}.safetensors"
            with atomic_write(self.file.with_name(name)) as file:
                file.write(self.file.read_bytes())
        kept = sorted(self.file.parent.glob("best-[0-9]*-*.safetensors"))
        candidates = [(load(path), read_checkpoint(path).training.get("step", 0)) for path in kept]
        candidates += [(model, step)] if step else []
        if candidates:
            # Written once, so that a stop half way cannot leave a worse one as the best of these scenes.
            self.offer(*max(((*candidate, score(candidate[0])) for candidate in candidates), key=lambda c: c[2]))
