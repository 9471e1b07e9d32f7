"""Audit the marked SST-2 adapter, with nine real adapters and labeled examples.

python -m benchmarks.attacks MARKED --key KEY --out DIRECTORY
"""

import argparse
from pathlib import Path

from benchmarks.reference import prepare_adapters, read_adapters, read_sst2_pairs
from scanner.allocator import reuse_freed_memory
from scanner.audit_page import write_audit
from scanner.cli.output import log_progress
from watermarking import Detector, load_key, read_adapter
from watermarking.attacks.audit import AuditOptions, run_audit
from watermarking.files import stage_directory
from watermarking.progress import observe_progress
from watermarking.training.prompt_files import Example


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("marked", type=Path)
    parser.add_argument("--key", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    reuse_freed_memory()
    others = read_adapters(prepare_adapters("flan")[1])
    audit_options = AuditOptions(others, [Example(*pair) for pair in read_sst2_pairs("dev")])
    marked = read_adapter(options.marked).adapter
    with stage_directory(options.out) as staging_path, observe_progress(log_progress):
        report = run_audit(Detector(), marked, load_key(options.key), audit_options)
        write_audit(report, "the SST-2 adapter", staging_path)


if __name__ == "__main__":
    main()
