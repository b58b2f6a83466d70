import numpy as np
import pytest
import soundfile

from harness.data import sounds

WAVE = np.sin(np.arange(1600) / 6).astype("float32")


def test_a_header_that_says_no_bytes_is_not_taken_for_silence(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", WAVE / 2, 16000)
    whole = path.read_bytes()
    path.write_bytes(whole[:4] + (36).to_bytes(4, "little") + whole[8:40] + bytes(4) + whole[44:])
    with pytest.raises(ValueError, match=r"a\.wav has no samples"):
        sounds.read(path, 16000)


@pytest.mark.parametrize("scale", [32767, np.nan])
def test_floats_that_are_no_sound_are_refused(tmp_path, scale):
    soundfile.write(path := tmp_path / "a.wav", WAVE * scale, 16000, subtype="FLOAT")
    with pytest.raises(ValueError, match=r"a\.wav has a sample of"):
        sounds.read(path, 16000)


def test_a_loud_mix_is_read_as_it_is(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", WAVE * 2, 16000, subtype="FLOAT")
    assert np.array_equal(sounds.read(path, 16000), WAVE * 2)
