//! Checks the set-up by trying each part, and each within a time limit.

mod driver;
mod folder;
mod network;
mod probe;
mod trial;

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;

use crate::device::survey;
use crate::proxy::Target;
use crate::timed::Timed;

const PATIENCE: Duration = Duration::from_secs(10);

pub struct Setup {
    /// `None` if the user named none.
    pub upstream: Option<Target>,
    pub upstream_ca: Option<PathBuf>,
    /// The best first.
    pub data_dirs: Vec<PathBuf>,
    /// Empty if the user named none.
    pub python: Vec<OsString>,
}

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    #[serde(flatten)]
    pub verdict: Verdict,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    /// gpuspan works with less, or the check could not be made.
    Warning,
    Fault,
}

#[derive(Clone, Serialize)]
pub struct Verdict {
    pub status: Status,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
}

impl Verdict {
    fn ok(detail: impl Into<String>) -> Self {
        Self { status: Status::Ok, detail: detail.into(), remedy: None }
    }

    fn warning(detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { status: Status::Warning, detail: detail.into(), remedy: Some(remedy.into()) }
    }

    fn fault(detail: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { status: Status::Fault, ..Self::warning(detail, remedy) }
    }

    /// For one of gpuspan's own errors, whose last sentence is its remedy.
    fn fault_from(error: &str, otherwise: &str) -> Self {
        let (detail, remedy) = error.rsplit_once(". ").unwrap_or((error, otherwise));
        Self::fault(detail, remedy)
    }

    fn unchecked(reason: &str) -> Self {
        Self { status: Status::Warning, detail: format!("not checked, because {reason}"), remedy: None }
    }

    fn hung(subject: &str, remedy: &str) -> Self {
        Self::fault(format!("{subject} did not answer in {} s", PATIENCE.as_secs()), remedy)
    }
}

pub fn examine(setup: Setup) -> io::Result<Vec<Check>> {
    let cuda = Timed::start(PATIENCE, driver::start_cuda)?;
    let survey = Timed::start(PATIENCE, survey::once)?;
    let upstream =
        Timed::start(PATIENCE, move || network::upstream(setup.upstream, setup.upstream_ca.as_deref()))?;
    let collector = Timed::start(PATIENCE, network::collector)?;
    let folder = Timed::start(PATIENCE, move || folder::prepare(&setup.data_dirs))?;

    let slow_disk = |subject| Verdict::hung(subject, "Choose a folder on a local disk with --data-dir");
    let (data, workplace) = folder.wait().unwrap_or_else(|| (slow_disk("the data folder"), None));
    let history = match workplace.as_ref().map(|workplace| workplace.folder.clone()) {
        Some(folder) => {
            let history = Timed::start(PATIENCE, move || folder::history(&folder))?;
            history.wait().unwrap_or_else(|| slow_disk("the history"))
        }
        None => Verdict::unchecked(folder::UNUSABLE),
    };
    let (cuda, survey) = (cuda.wait(), survey.wait());
    let before = survey.as_ref().and_then(|survey| survey.as_ref().ok());
    let [hook, cupti, pids] = match &workplace {
        Some(workplace) => probe::examine(&setup.python, workplace, before)?,
        None => [(); 3].map(|()| Verdict::unchecked(folder::UNUSABLE)),
    };
    let upstream = upstream.wait().unwrap_or_else(|| Verdict::hung("the app", network::UPSTREAM_REMEDY));
    let collector =
        collector.wait().unwrap_or_else(|| Verdict::hung("the collector", network::COLLECTOR_REMEDY));
    let verdicts = [
        ("driver", driver::cuda(cuda, before)),
        ("nvml", driver::nvml(survey.as_ref())),
        ("cupti", cupti),
        ("hook", hook),
        ("upstream", upstream),
        ("collector", collector),
        ("pids", pids),
        ("data", data),
        ("history", history),
    ];
    Ok(verdicts.into_iter().map(|(name, verdict)| Check { name, verdict }).collect())
}
