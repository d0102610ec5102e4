"""The audit of a prepared dataset. `prepare` returns it, and audit.json caches it."""

from pipelines.config.result import CommandResult
from pipelines.data.dataset import SplitCounts
from pipelines.runtime.console import format_table
from yolo_core.datasets.issues import DatasetIssue, group_issues_by_code

_MAX_LISTED_CLASSES = 20


class PrepareResult(CommandResult):
    dataset: str
    """The directory of the prepared dataset."""
    fingerprint: str
    classes: list[str]
    splits: dict[str, SplitCounts]
    findings: list[DatasetIssue]
    report: str
    """The URI of the HTML report."""

    def format_status(self) -> str:
        """Return two lines, for commands that prepare a dataset as their first step."""
        image_counts = ", ".join(f"{counts.images:,} {name}" for name, counts in self.splits.items())
        issue_counts = ", ".join(f"{len(group):,} {group[0].code}" for group in group_issues_by_code(self.findings))
        return (
            f"Images: {image_counts}. Classes: {len(self.classes)}. Findings: {issue_counts or 'none'}.\n"
            f"Data report: {self.report}"
        )

    def format_summary(self) -> str:
        uris = f"Dataset: {self.dataset}\nReport:  {self.report}"
        return "\n\n".join([self._format_splits(), self._format_classes(), self._format_issues(), uris])

    def _format_splits(self) -> str:
        rows = [[name, *(f"{count:,}" for count in dict(counts).values())] for name, counts in self.splits.items()]
        return "\n".join(format_table(["split", *SplitCounts.model_fields], rows))

    def _format_classes(self) -> str:
        unlisted_count = len(self.classes) - _MAX_LISTED_CLASSES
        suffix = f" and {unlisted_count} more" if unlisted_count > 0 else ""
        return f"Classes: {', '.join(self.classes[:_MAX_LISTED_CLASSES])}{suffix}"

    def _format_issues(self) -> str:
        lines = []
        for group in group_issues_by_code(self.findings):
            issue = group[0]
            count_suffix = f" ({len(group):,}, the first shown)" if len(group) > 1 else ""
            lines += [
                f"{issue.level}: {issue.code}{count_suffix}",
                f"  {issue.location}: {issue.message}",
                f"  Fix: {issue.fix}",
            ]
        return "\n".join(lines) or "No findings."
