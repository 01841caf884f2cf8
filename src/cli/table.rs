//! Columns of text for a terminal.

use ratatui::text::Span;

use crate::model::printable;

/// A heading that starts with `>` aligns its column to the right. An empty cell shows a dash.
pub fn render<const N: usize>(head: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let shown = |cell: String| if cell.is_empty() { "-".to_owned() } else { printable(&cell) };
    let titles = head.map(|title| title.trim_start_matches('>').to_owned());
    let rows: Vec<_> = [titles].into_iter().chain(rows.into_iter().map(|row| row.map(shown))).collect();
    let width = |cell: &String| Span::raw(cell).width();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| width(&row[column])).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: [String; N] = std::array::from_fn(|column| {
            let padding = " ".repeat(widths[column] - width(&row[column]));
            if head[column].starts_with('>') {
                padding + &row[column]
            } else {
                row[column].clone() + &padding
            }
        });
        cells.join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
