//! What the command line says of itself.

use clap::error::ErrorKind;

use crate::model::printable;

/// A mistake in one line with its remedy, in place of clap's page. `None` for help and the version.
pub fn one_line(error: &clap::Error) -> Option<String> {
    use ErrorKind::{DisplayHelp, DisplayHelpOnMissingArgumentOrSubcommand, DisplayVersion, ValueValidation};
    if matches!(error.kind(), DisplayHelp | DisplayHelpOnMissingArgumentOrSubcommand | DisplayVersion) {
        return None;
    }
    let page = error.to_string();
    let paragraphs = page.trim_start_matches("error: ").split("\n\n");
    let sentences = paragraphs
        .take_while(|text| !text.starts_with("Usage: ") && !text.starts_with("For more information"))
        .map(|text| text.lines().map(str::trim).collect::<Vec<_>>().join(" "));
    let line = printable(&sentences.collect::<Vec<_>>().join("; "));
    // Our own parsers' messages hold their remedy.
    Some(if error.kind() == ValueValidation { line } else { format!("{line}. See --help") })
}
