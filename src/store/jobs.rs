//! Jobs. Their table is narrow, is keyed by the start and has no index, so that a write is an
//! append and any filter or order is one quick scan. The rest of each job is in `details`.

use rusqlite::types::{ToSql, Value as Cell};
use rusqlite::{CachedStatement, Connection, OptionalExtension, Row, params};
use serde::Deserialize;

use super::row::JobRow;
use super::{Error, Store, keys, packing};
use crate::model::{Bar, KernelLog, Period, StoredJob, TraceId};

/// A caller may put any number of jobs in one trace.
const MAX_JOBS_OF_TRACE: u32 = 100;

#[derive(Clone, Debug)]
pub struct Filter {
    pub period: Period,
    /// These two match any part of the text.
    pub name: Option<String>,
    pub user: Option<String>,
    pub outcome: Option<String>,
    pub label: Option<String>,
    pub min_duration_ms: Option<f64>,
}

impl Default for Filter {
    fn default() -> Self {
        Self {
            period: Period::ALL,
            name: None,
            user: None,
            outcome: None,
            label: None,
            min_duration_ms: None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Sort {
    #[default]
    Start,
    Duration,
    Queue,
    Gpu,
    Wait,
    WaitCaused,
    Memory,
    Energy,
}

#[derive(Clone, Copy, Debug)]
pub struct Page {
    pub sort: Sort,
    pub ascending: bool,
    pub limit: u32,
    pub offset: u32,
}

impl Page {
    pub fn latest(limit: u32) -> Self {
        Self { sort: Sort::Start, ascending: false, limit, offset: 0 }
    }

    /// Jobs that lack the figure come last either way.
    fn order(self) -> String {
        let direction = if self.ascending { "ASC" } else { "DESC" };
        let column = match self.sort {
            Sort::Start => return format!("id {direction}"),
            Sort::Duration => "duration_ms",
            Sort::Queue => "queue_ms",
            Sort::Gpu => "gpu_ms",
            Sort::Wait => "wait_ms",
            Sort::WaitCaused => "wait_caused_ms",
            Sort::Memory => "peak_bytes",
            Sort::Energy => "energy_j",
        };
        // With the oldest first among equals, a row that ties need not enter the sorter.
        format!("{column} {direction} NULLS LAST, id")
    }
}

/// Writes the jobs of one commit.
pub struct Inserter<'a> {
    connection: &'a Connection,
    job: CachedStatement<'a>,
    details: CachedStatement<'a>,
}

impl<'a> Inserter<'a> {
    pub fn new(connection: &'a Connection) -> rusqlite::Result<Self> {
        let job = "INSERT OR IGNORE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        Ok(Self {
            connection,
            job: connection.prepare_cached(job)?,
            details: connection.prepare_cached("INSERT OR REPLACE INTO details VALUES (?, ?, ?)")?,
        })
    }

    /// Returns its id, or `None` if it is there already, as after a second replay.
    pub fn put(&mut self, job: &JobRow) -> rusqlite::Result<Option<i64>> {
        let [queue_ms, gpu_ms, wait_ms, wait_caused_ms, energy_j, cost, rough_gpu_ms] = job.figures;
        let (mut id, span) = (job.start_unix_ns, job.span.0 as i64);
        while 0
            == self.job.execute(params![
                id,
                job.duration_ms,
                (job.trace.0 >> 64) as i64,
                job.trace.0 as i64,
                span,
                queue_ms,
                gpu_ms,
                wait_ms,
                wait_caused_ms,
                job.peak_bytes,
                energy_j,
                cost,
                rough_gpu_ms,
                job.outcome.as_deref(),
                job.name.as_str(),
                job.user.as_deref(),
                job.label.as_deref(),
            ])?
        {
            let holder = "SELECT span FROM jobs WHERE id = ?";
            if self.connection.query_row(holder, [id], |row| row.get::<_, i64>(0))? == span {
                return Ok(None);
            }
            id += 1;
        }
        let (lanes, span) = (packing::json(&job.lanes_json)?, packing::json(&job.span_json)?);
        self.details.execute(params![id, lanes.cell(), span.cell()])?;
        if let Some(log) = &job.kernels {
            let mut insert =
                self.connection.prepare_cached("INSERT OR REPLACE INTO kernels VALUES (?, ?, ?, ?)")?;
            insert.execute(params![id, job.duration_ms, job.has_failed, packing::kernels(log)?])?;
        }
        Ok(Some(id))
    }
}

/// The columns that [`trace_id`] and [`stored_job`] read.
const HEAD: &str = "id, trace_high, trace_low, name, user, duration_ms";

fn trace_id(row: &Row<'_>) -> rusqlite::Result<TraceId> {
    Ok(TraceId(u128::from(row.get::<_, i64>(1)? as u64) << 64 | u128::from(row.get::<_, i64>(2)? as u64)))
}

fn stored_job(row: &Row<'_>) -> Result<StoredJob, Error> {
    let id = row.get::<_, i64>(0)? as u64;
    let (name, user, duration_ms) = (row.get(3)?, row.get(4)?, row.get(5)?);
    Ok(StoredJob {
        id,
        trace_id: trace_id(row)?,
        name,
        user,
        start_unix_ns: id,
        duration_ms,
        detail: keys::lengthen(packing::read_json(row.get_ref(6)?)?),
    })
}

/// SQLite's integers are signed.
pub fn bounds(period: Period) -> (i64, i64) {
    (period.since.min(Period::ALL.until) as i64, period.until.min(Period::ALL.until) as i64)
}

impl Store {
    /// Finds the ids first, so that only they pass through the sorter.
    fn jobs_where(
        &self,
        condition: &str,
        values: &[&dyn ToSql],
        page: Page,
    ) -> Result<Vec<StoredJob>, Error> {
        let (order, Page { limit, offset, .. }) = (page.order(), page);
        let mut query = self.0.prepare(&format!(
            "SELECT {HEAD}, span_json FROM jobs JOIN details USING (id)
             WHERE id IN (SELECT id FROM jobs WHERE {condition} ORDER BY {order} LIMIT {limit} OFFSET {offset})
             ORDER BY {order}"
        ))?;
        query.query_and_then(values, stored_job)?.collect()
    }

    pub fn jobs(&self, filter: &Filter, page: Page) -> Result<Vec<StoredJob>, Error> {
        let (since, until) = bounds(filter.period);
        let text = |text: &Option<String>| text.clone().map(Cell::Text);
        let tests = [
            ("id >= ?", Some(Cell::Integer(since))),
            ("id < ?", Some(Cell::Integer(until))),
            ("duration_ms >= ?", filter.min_duration_ms.map(Cell::Real)),
            ("outcome = ?", text(&filter.outcome)),
            ("label = ?", text(&filter.label)),
            ("instr(name, ?)", text(&filter.name)),
            ("instr(user, ?)", text(&filter.user)),
        ];
        let given = tests.iter().filter_map(|(test, value)| Some((*test, value.as_ref()? as &dyn ToSql)));
        let (conditions, values): (Vec<_>, Vec<_>) = given.unzip();
        self.jobs_where(&conditions.join(" AND "), &values, page)
    }

    /// The jobs whose trace id starts with these hexadecimal digits, the newest first.
    pub fn jobs_of_trace(&self, prefix: &str) -> Result<Vec<StoredJob>, Error> {
        let padded = |digit: &str| {
            TraceId::try_from(format!("{prefix}{}", digit.repeat(32_usize.checked_sub(prefix.len())?))).ok()
        };
        let is_hex = !prefix.is_empty() && prefix.bytes().all(|byte| byte.is_ascii_hexdigit());
        let Some((TraceId(first), TraceId(last))) = padded("0").zip(padded("f")).filter(|_| is_hex) else {
            return Ok(Vec::new());
        };
        // The first digit fixes the sign of the upper half, and the seventeenth that of the lower.
        let (low_first, low_last) =
            if prefix.len() > 16 { (first as i64, last as i64) } else { (i64::MIN, i64::MAX) };
        let values = params![(first >> 64) as i64, (last >> 64) as i64, low_first, low_last];
        self.jobs_where(
            "trace_high BETWEEN ? AND ? AND trace_low BETWEEN ? AND ?",
            values,
            Page::latest(MAX_JOBS_OF_TRACE),
        )
    }

    /// The latest of the jobs that overlap the period, the oldest first.
    pub fn bars(&self, period: Period, limit: u32) -> Result<Vec<Bar>, Error> {
        let (since, until) = bounds(period);
        let longest: Option<f64> =
            self.0.query_row("SELECT duration_ms FROM longest", [], |row| row.get(0))?;
        let earliest = since.saturating_sub((longest.unwrap_or(0.0) * 1e6) as i64 + 1);
        let mut query = self.0.prepare(&format!(
            "SELECT {HEAD}, outcome, lanes_json FROM jobs CROSS JOIN details USING (id)
             WHERE id >= ? AND id < ? AND id + duration_ms * 1e6 >= ? ORDER BY id DESC LIMIT ?"
        ))?;
        let bars = query.query_and_then(params![earliest, until, since, limit], |row| {
            let (start_unix_ns, lanes) = (row.get::<_, i64>(0)? as u64, packing::read_json(row.get_ref(7)?)?);
            Ok(Bar {
                trace_id: trace_id(row)?,
                name: row.get(3)?,
                user: row.get(4)?,
                outcome: row.get(6)?,
                start_unix_ns,
                duration_ms: row.get(5)?,
                lanes,
            })
        })?;
        let mut bars = bars.collect::<Result<Vec<_>, Error>>()?;
        bars.reverse();
        Ok(bars)
    }

    pub fn kernels(&self, job: u64) -> Result<Option<KernelLog>, Error> {
        let packed = self
            .0
            .query_row("SELECT log FROM kernels WHERE id = ?", [job as i64], |row| row.get::<_, Vec<u8>>(0));
        packed.optional()?.map(|bytes| packing::read_kernels(&bytes)).transpose()
    }
}
