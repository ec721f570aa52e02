import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gcm_otel import xid
from tests.support.harness import recording


def facts(name):
    with recording(f"xid/{name}").open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def nvlink5(intrinfo, status, word="Fatal"):
    return f"UNIT {word} XC0 i0 Link 07 ({intrinfo:#010x} {status:#010x} 0x00000000 0x00000000)"


def test_every_code_has_a_name_and_a_description():
    assert [entry.code for entry in xid.entries("xid")] == list(range(1, 187))
    for entry in xid.entries("xid") + xid.entries("sxid"):
        assert entry.mnemonic.isupper() and entry.description.endswith(".")
    assert xid.mnemonic("xid", 119) == "GSP_RPC_TIMEOUT"
    assert xid.mnemonic("xid", 999) is None
    assert xid.mnemonic("mce", 1) is None


@pytest.mark.parametrize(
    ("impact", "codes"),
    [
        ("reset", [48, 62, 64, 79, 95, 109, 119, 120, 151]),
        ("application", [13, 31, 43, 94, 137]),
        ("harmless", [45, 63, 106]),
        ("investigate", [54, 74, 92, 145, 149, 154, 171]),
        ("unknown", [0, 175, 999]),
    ],
)
def test_the_impact_of_a_bare_code(impact, codes):
    assert {xid.diagnose("xid", code).impact for code in codes} == {impact}


@pytest.mark.parametrize(
    ("code", "intrinfo", "status", "impact", "advice"),
    [
        (144, 0x21, 0x2, "reset", "RESET_GPU"),
        (144, 0x01, 0x2, "reset", "RESET_GPU"),  # The layout from R575 on.
        (144, 0x01, 0x8, "harmless", "IGNORE"),
        (144, 0x01, 0x8 | 0x2, "reset", "RESET_GPU"),
        (144, 0x01, 0x8 | 0x4, "harmless", "IGNORE"),
        (144, 0x01, 0x8 | 0x4000, "investigate", "WORKFLOW_NVLINK5_ERR"),
        (144, 0x01, 0x2 | 0x4000, "reset", "RESET_GPU"),
        (144, 0x01, 0, "investigate", "WORKFLOW_NVLINK5_ERR"),
        (145, 0x04, 0x4, "harmless", "XID_154_EVAL"),
        (149, 0x026001C6, 0, "harmless", "IGNORE"),
        (149, 0x02100011, 0, "reset", "RESET_GPU"),
        (149, 0x03F001C6, 0, "investigate", "WORKFLOW_NVLINK5_ERR"),
        (149, 0x14, 3, "harmless", "IGNORE"),  # A value, not the bits of the fatal 1.
    ],
)
@pytest.mark.parametrize("word", ["Fatal", "Nonfatal"])
def test_nvlink5_registers_decide_and_the_printed_word_does_not(
    code, intrinfo, status, impact, advice, word
):
    diagnosis = xid.diagnose("xid", code, nvlink5(intrinfo, status, word))
    assert (diagnosis.impact, diagnosis.advice) == (impact, advice)


@pytest.mark.parametrize(
    ("registers", "impact", "says"),
    [
        ("0x0, 0x0, 0x10000, 0x0, 0x0, 0x0, 0x0", "reset", "on link 3 is fatal"),
        ("0x11, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0", "reset", "parity"),
        ("0x40800001, 0x0, 0x0, 0x0, 0x100000, 0x0, 0x0", "harmless", "no action"),
        ("0x100000, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0", "investigate", "elsewhere"),
    ],
)
def test_xid_74(registers, impact, says):
    diagnosis = xid.diagnose("xid", 74, f"NVLink: fatal error detected on link 3({registers})")
    assert diagnosis.impact == impact and says in diagnosis.description


def test_xid_74_is_not_fatal_unless_the_driver_says_so():
    assert xid.diagnose("xid", 74, "NVLink: non-fatal error on link 1").impact == "investigate"


@pytest.mark.parametrize(
    ("change", "impact", "advice"),
    [
        ("0x0 (None) to 0x1 (GPU Reset Required)", "reset", "RESET_GPU"),
        ("0x1 (GPU Reset Required) to 0x2 (Node Reboot Required)", "reset", "RESTART_BM"),
        ("0x0 (None) to 0x4 (Drain and Reset)", "reset", "DRAIN_AND_RESET"),
        ("0x1 (GPU Reset Required) to 0x0 (None)", "harmless", "IGNORE"),
        ("0x0 (None) to 0x3 (Drain P2P)", "investigate", "DRAIN_P2P"),
        ("0x0 (None) to 0x9 (New)", "investigate", "XID_154"),
        ("0x1 (GPU Reset Required) t", "investigate", "XID_154"),
    ],
)
def test_the_last_action_of_xid_154_is_current(change, impact, advice):
    diagnosis = xid.diagnose("xid", 154, f"GPU recovery action changed from {change}")
    assert (diagnosis.impact, diagnosis.advice) == (impact, advice)


@pytest.mark.parametrize(
    ("code", "impacts"),
    [
        (23001, ["reset", "reset", "reset"]),
        (20034, ["reset", "harmless", "investigate"]),
        (22013, ["investigate", "harmless", "harmless"]),
        (29999, ["reset", "harmless", "unknown"]),
    ],
)
def test_sxids_printed_as_fatal_non_fatal_and_neither(code, impacts):
    details = ["Fatal, Link 01 x", "Non-fatal, Link 01 x", "Data {0x0}"]
    assert [xid.diagnose("sxid", code, detail).impact for detail in details] == impacts


@given(st.sampled_from([74, *range(144, 151), 154]), st.text())
def test_text_that_cannot_be_decoded_is_never_fatal(code, text):
    assert xid.diagnose("xid", code, text).impact == "investigate"


def test_the_catalog_agrees_with_nvidias():
    for row in facts("xid_facts.tsv"):
        entry = xid.lookup("xid", int(row["code"]))
        assert (entry.mnemonic, entry.advice or "") == (row["mnemonic"], row["immediate_action"])
        resets = row["immediate_action"] in ("RESET_GPU", "RESTART_BM", "RESTART_VM")
        assert (entry.impact == "reset") == (resets or entry.code == 48)
    for row in facts("sxid_facts.tsv"):
        entry = xid.lookup("sxid", int(row["code"]))
        assert entry.mnemonic == row["identifier"]
        assert (entry.impact == "reset") == (row["class"] == "always-fatal")


@pytest.mark.parametrize("layout", ["intrinfo_v1_before_r575", "intrinfo_v2_from_r575"])
@pytest.mark.parametrize("free_bits", "01")
def test_nvlink5_decoding_agrees_with_nvidias_table(layout, free_bits):
    for row in facts("nvlink5_decode.tsv"):
        intrinfo = int(row[layout].replace("-", free_bits), 2)
        detail = nvlink5(intrinfo, int(row["error_status"], 16))
        diagnosis = xid.diagnose("xid", int(row["xid"]), detail)
        assert diagnosis.advice == row["immediate_action"], row
        assert diagnosis.follow_up == row["investigatory_action"], row
