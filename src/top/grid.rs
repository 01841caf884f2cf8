//! Lines up cells in columns. Names give way to figures, and whatever is cut ends in an ellipsis,
//! so that half a number never passes for a whole one.

use ratatui::prelude::*;

const GAP: &str = "  ";
const SHORTEST_TEXT: usize = 6;

#[derive(Clone, Copy, PartialEq)]
pub enum Column {
    /// Aligned left, and shortened when room is short.
    Text,
    /// Aligned left.
    Word,
    /// Aligned right.
    Figure,
}

/// A column with nothing in it takes no room.
pub fn align<const N: usize>(
    columns: [Column; N],
    rows: Vec<[Span<'static>; N]>,
    room: usize,
) -> Vec<Line<'static>> {
    let mut widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].width()).max().unwrap_or(0));
    let gaps = widths[1..].iter().filter(|width| **width > 0).count();
    for _ in room..widths.iter().sum::<usize>() + GAP.len() * gaps {
        let texts =
            (0..N).filter(|&column| columns[column] == Column::Text && widths[column] > SHORTEST_TEXT);
        let Some(widest) = texts.max_by_key(|&column| widths[column]) else { break };
        widths[widest] -= 1;
    }
    let line = |row: [Span<'static>; N]| {
        let mut line = Line::default();
        for (column, cell) in row.into_iter().enumerate() {
            let cell = fit(cell.into(), widths[column]);
            let padding = [Span::raw(" ".repeat(widths[column].saturating_sub(cell.width())))];
            line.extend((column > 0 && widths[column] > 0).then(|| Span::raw(GAP)));
            match columns[column] {
                Column::Figure => line.extend(padding.into_iter().chain(cell)),
                _ if column == N - 1 => line.extend(cell),
                _ => line.extend(cell.into_iter().chain(padding)),
            }
        }
        fit(line, room)
    };
    rows.into_iter().map(line).collect()
}

pub fn heading<const N: usize>(titles: [&'static str; N]) -> [Span<'static>; N] {
    titles.map(Stylize::dim)
}

/// A section's title.
pub fn rule(title: String, note: String, width: usize) -> Line<'static> {
    let mut line = Line::from(title.bold());
    line.extend((!note.is_empty()).then(|| Span::raw(format!("  {note}"))));
    if let Some(rest) = width.checked_sub(line.width() + 1) {
        line.push_span(format!(" {}", "─".repeat(rest)).dim());
    }
    fit(line, width)
}

/// At most `room` cells of the line.
pub fn fit(line: Line<'static>, room: usize) -> Line<'static> {
    if line.width() <= room {
        return line;
    }
    let Some(mut left) = room.checked_sub(1) else { return Line::default() };
    let graphemes = line.styled_graphemes(Style::new());
    let pieces = graphemes.map(|grapheme| Span::styled(grapheme.symbol.to_owned(), grapheme.style));
    let kept = pieces.take_while(|piece| left.checked_sub(piece.width()).map(|rest| left = rest).is_some());
    kept.chain([Span::raw("…")]).collect()
}
