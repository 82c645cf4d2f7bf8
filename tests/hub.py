"""The Hub's cache as one online use leaves it, with the network off."""

import hashlib
import json
import shutil

from huggingface_hub import constants


class Hub:
    def __init__(self, folder, monkeypatch):
        self.cache = folder / "hub"
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(self.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def push(self, name, model, *, branch="main", listed=True, fetched=None):
        """Returns the commit. Only a cache that has `listed` the files knows of those not `fetched`."""
        repository = self.cache / f"models--{name.replace('/', '--')}"
        commit = hashlib.sha1(f"{model} {branch}".encode()).hexdigest()
        for folder in (f"snapshots/{commit}", "refs", "trees"):
            (repository / folder).mkdir(parents=True, exist_ok=True)
        files = {
            file.name: {"size": file.stat().st_size, "blob_id": "0"}
            for file in model.iterdir()
            if file.is_file()
        }
        for file in fetched or files:
            shutil.copyfile(model / file, repository / "snapshots" / commit / file)
        (repository / "refs" / branch).write_text(commit)
        if listed:
            (repository / f"trees/{commit}.json").write_text(
                json.dumps({"format_version": 1, "files": files})
            )
        return commit
