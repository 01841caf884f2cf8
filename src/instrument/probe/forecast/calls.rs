//! The driver's calls that forecasting must hear of: those on graphs, and waits, which check it.

use super::state::Forecasting;
use super::waits;
use crate::cupti::CallbackData;
use crate::notes::Note;
use crate::outbox::Outbox;
use crate::shapes;
use crate::tags::Tags;

const BEGIN_CAPTURE: [u32; 6] = [495, 496, 539, 540, 720, 721];
const END_CAPTURE: [u32; 2] = [497, 498];
const MAKE_GRAPH: [u32; 6] = [501, 513, 578, 643, 656, 657];
/// These destroy or change the graph that is their first argument.
const REPLACE_GRAPH: [u32; 9] = [516, 561, 696, 538, 692, 562, 586, 650, 714];
const LAUNCH_GRAPH: [u32; 3] = [514, 515, 819];
/// The waits for a context or a stream.
const WAIT_FOR_ALL: [u32; 4] = [17, 126, 440, 800];
const WAIT_FOR_EVENT: u32 = 121;

pub fn ids() -> impl Iterator<Item = u32> {
    let graphs = BEGIN_CAPTURE.into_iter().chain(END_CAPTURE).chain(MAKE_GRAPH).chain(REPLACE_GRAPH);
    graphs.chain(WAIT_FOR_ALL).chain([WAIT_FOR_EVENT])
}

/// # Safety
/// `call` must be CUPTI's data for the driver function `id`.
pub unsafe fn launched_graph(id: u32, call: &CallbackData) -> Option<usize> {
    // SAFETY: the first argument of these two is the graph.
    LAUNCH_GRAPH[..2].contains(&id).then(|| unsafe { call.arguments.read() }.addr())
}

/// Returns false for a call that launches something.
///
/// # Safety
/// `call` must be CUPTI's data for the driver function `id`.
pub unsafe fn on_call(
    forecasting: &Forecasting,
    outbox: &Outbox,
    tags: Tags,
    id: u32,
    call: &CallbackData,
    resume_tracing: impl FnOnce(),
) -> bool {
    let is_entry = call.site == 0;
    if LAUNCH_GRAPH.contains(&id) {
        // CUPTI 13.0 crashes if it is finalized under a graph.
        forecasting.forbid_finalizing();
        return false;
    } else if BEGIN_CAPTURE.contains(&id) || MAKE_GRAPH.contains(&id) {
        forecasting.forbid_finalizing();
        resume_tracing();
        match BEGIN_CAPTURE.contains(&id) {
            true if is_entry => forecasting.capture_began(),
            // SAFETY: on exit, CUPTI points to the call's status.
            true if unsafe { call.status.read() } != 0 => forecasting.capture_ended(),
            _ => {}
        }
        return true;
    } else if END_CAPTURE.contains(&id) {
        (!is_entry).then(|| forecasting.capture_ended());
        return true;
    } else if REPLACE_GRAPH.contains(&id) {
        // SAFETY: these have a first argument.
        forecasting.forget_graph(unsafe { call.arguments.read() }.addr());
        return true;
    }
    let is_for_all = WAIT_FOR_ALL.contains(&id);
    let is_sync = is_for_all || id == WAIT_FOR_EVENT;
    // SAFETY: the caller vouches for the data.
    if let Some(bytes) = unsafe { shapes::copied_bytes(id, call) }.or(is_sync.then_some(0)) {
        let is_counting = forecasting.is_counting();
        if is_entry {
            waits::begin(is_counting);
        } else if let Some(wait) = waits::end(tags.owner(), bytes, is_for_all).filter(|_| is_counting) {
            outbox.note(Note::Waited(wait));
        }
    }
    is_sync
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_match_nvidias() {
        use cudarc::cupti::sys::CUpti_driver_api_trace_cbid::*;
        let theirs = [
            CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCapture,
            CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCapture_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCapture_v2,
            CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCapture_v2_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuStreamEndCapture,
            CUPTI_DRIVER_TRACE_CBID_cuStreamEndCapture_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuGraphCreate,
            CUPTI_DRIVER_TRACE_CBID_cuGraphInstantiate,
            CUPTI_DRIVER_TRACE_CBID_cuGraphInstantiate_v2,
            CUPTI_DRIVER_TRACE_CBID_cuGraphInstantiateWithFlags,
            CUPTI_DRIVER_TRACE_CBID_cuGraphInstantiateWithParams,
            CUPTI_DRIVER_TRACE_CBID_cuGraphInstantiateWithParams_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuGraphExecDestroy,
            CUPTI_DRIVER_TRACE_CBID_cuGraphExecUpdate,
            CUPTI_DRIVER_TRACE_CBID_cuGraphExecUpdate_v2,
            CUPTI_DRIVER_TRACE_CBID_cuGraphExecKernelNodeSetParams,
            CUPTI_DRIVER_TRACE_CBID_cuGraphExecKernelNodeSetParams_v2,
            CUPTI_DRIVER_TRACE_CBID_cuGraphExecMemcpyNodeSetParams,
            CUPTI_DRIVER_TRACE_CBID_cuGraphExecChildGraphNodeSetParams,
            CUPTI_DRIVER_TRACE_CBID_cuGraphNodeSetEnabled,
            CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch,
            CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuCtxSynchronize,
            CUPTI_DRIVER_TRACE_CBID_cuStreamSynchronize,
            CUPTI_DRIVER_TRACE_CBID_cuStreamSynchronize_ptsz,
            CUPTI_DRIVER_TRACE_CBID_cuEventSynchronize,
        ];
        let graphs = [&BEGIN_CAPTURE[..4], &END_CAPTURE, &MAKE_GRAPH, &REPLACE_GRAPH[..8]].concat();
        let ours = [&graphs[..], &LAUNCH_GRAPH[..2], &WAIT_FOR_ALL[..3], &[WAIT_FOR_EVENT]].concat();
        assert_eq!(ours, theirs.map(|id| id as u32));
    }
}
