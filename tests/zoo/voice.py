"""Speak sentences with a voice of Piper's, so that the tests need no recordings."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import soundfile
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly

_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# Each sentence with its phonemes.
SENTENCES = {
    "the door is open": "ðə dˈoːɹ ɪz ˈoʊpən.",  # noqa: RUF001
    "she found the little book under the table": "ʃiː fˈaʊnd ðə lˈɪɾəl bˈʊk ˌʌndɚ ðə tˈeɪbəl.",  # noqa: RUF001
    "we walked to the river in the morning": "wiː wˈɔːkt tə ðə ɹˈɪvɚɹ ɪnðə mˈɔːɹnɪŋ.",  # noqa: RUF001
}


def file():
    return hf_hub_download("rhasspy/piper-voices", _VOICE)


def inputs_for(phonemes, scales=(0.667, 1, 0.8)):
    """Return the voice's inputs. The `scales` are those of the noise, the duration, and the duration's noise."""
    ids = json.loads(Path(hf_hub_download("rhasspy/piper-voices", f"{_VOICE}.json")).read_bytes())["phoneme_id_map"]
    tokens = [token for phoneme in f"^{phonemes}" for token in ids[phoneme] + ids["_"]] + ids["$"]
    return {"input": np.array([tokens]), "input_lengths": np.array([len(tokens)]), "scales": np.float32(scales)}


def speak(path, *sentences):
    """Write a recording of these sentences at 16 kHz, and return its path."""
    session = onnxruntime.InferenceSession(file(), providers=["CPUExecutionProvider"])
    waves = [session.run(None, inputs_for(SENTENCES[text], (0, 1.1, 0)))[0].ravel() for text in sentences]
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, resample_poly(np.concatenate(waves), 16_000, 22_050).clip(-1, 1), 16_000)
    return path
