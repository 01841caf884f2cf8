//! Turns the probe's and the hook's messages into events, hashing secrets and limiting text.

use serde::Deserialize;

use super::wire::{self, Message};
use crate::model::{
    Activity, GuardEvent, Hindrance, HostUse, InputSize, MAX_NAME_BYTES, MAX_STINTS, MAX_TEXT_BYTES, Member,
    Memory, Nanos, Operation, Origin, Outcome, Phase, Pool, ProbeEvent, Purpose, Room, Sequence, Share,
    Short, Shortage, SpanId, Stint, Tag, Tracing, Window, WorkKind, clip, is_about_input,
};
use crate::protocol::privacy::Salt;
use crate::protocol::{failure, kernel_name, trace_context};

const MAX_BATCH: usize = 1024;
/// No true overhead or error is a hundred times the whole.
const MAX_SHARE: f64 = 100.0;
const _: () = assert!(wire::EARLIER == crate::model::EARLIER);
const _: () = assert!(wire::LEAST_JUDGED_NS == crate::model::LEAST_JUDGED_NS);

/// The hook's JSON: `{"at": 1, "began": {...}}`.
#[derive(Deserialize)]
struct Said {
    at: Nanos,
    #[serde(flatten)]
    what: What,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum What {
    Queued {
        member: Caller,
        name: String,
        event: Option<String>,
        refused: bool,
        #[serde(default)]
        purpose: Purpose,
    },
    Prompted {
        member: Caller,
    },
    Withdrawn {
        member: Caller,
    },
    Began {
        tag: Tag,
        name: String,
        kind: WorkKind,
        members: Vec<Caller>,
        #[serde(default)]
        purpose: Purpose,
    },
    Called {
        tag: Tag,
        name: String,
        purpose: Purpose,
    },
    Machinery {
        traceparent: String,
    },
    Threw {
        tag: Tag,
        phase: Option<Phase>,
        origin: Origin,
    },
    Phase {
        tag: Tag,
        phase: Phase,
        start: Nanos,
    },
    Stage {
        tag: Tag,
        parent: Tag,
        name: String,
        start: Nanos,
    },
    StageOption {
        name: String,
        target: String,
        has_run: bool,
    },
    Input {
        tag: Tag,
        size: InputSize,
    },
    Answered {
        tag: Tag,
    },
    /// An exception and its causes.
    Raised {
        tag: Tag,
        messages: Vec<String>,
    },
    Step {
        tag: Tag,
        members: Vec<Tag>,
        engine: Option<u64>,
        #[serde(default)]
        sequences: Vec<Sequence>,
    },
    Submitted {
        tag: Tag,
        key: Tag,
    },
    Waited {
        tag: Tag,
        behind: Vec<(Tag, Nanos, Nanos)>,
    },
    Blocked {
        tag: Tag,
        is_blocked: bool,
    },
    Stints {
        tag: Tag,
        stints: Vec<Stint>,
    },
    Ended {
        tag: Tag,
        outcome: Outcome,
        error_type: Option<String>,
        route: Option<String>,
        host: Option<HostUse>,
    },
}

#[derive(Deserialize)]
struct Caller {
    traceparent: Option<String>,
    session: Option<String>,
    user: Option<String>,
    queued_at: Option<Nanos>,
    slot: Option<String>,
    connection: Option<String>,
}

fn name(text: String) -> String {
    clip(&text, MAX_NAME_BYTES)
}

fn clipped(purpose: Purpose) -> Purpose {
    match purpose {
        Purpose::Chat(function) => Purpose::Chat(name(function)),
        other => other,
    }
}

/// The event and when it happened, which is never later than `now`.
pub fn event(message: Message, now: Nanos, salt: &Salt) -> Option<(Nanos, ProbeEvent)> {
    let is_forecast = matches!(message, Message::Forecast { .. });
    let event = match message {
        Message::Hello { .. } | Message::Notice(_) => return None,
        Message::Hook(json) => {
            let Ok(Said { at, what }) = serde_json::from_str(&json) else {
                return Some((now, ProbeEvent::Lost { count: 1 }));
            };
            return Some((at.min(now), hook_event(what, at.min(now), salt)?));
        }
        Message::Tracing { at, state } => {
            let state = match state {
                wire::Tracing::Off => Tracing::Off,
                wire::Tracing::On => Tracing::On,
                wire::Tracing::Paused => Tracing::Paused,
            };
            return Some((at.min(now), ProbeEvent::Tracing(state)));
        }
        Message::Watermark { until } => ProbeEvent::Watermark { until: until.min(now) },
        Message::Lost { count } => ProbeEvent::Lost { count },
        Message::KernelName { id, mangled } => {
            ProbeEvent::KernelName { id, name: kernel_name::demangle(&mangled) }
        }
        Message::Timed { tag, elapsed } => ProbeEvent::Timed { tag, elapsed },
        Message::Memory(changes) => ProbeEvent::Memory(memory(changes)),
        Message::Shortage { at, tag, requested, room, memory: holders } => {
            let room = room.map(|wire::Room { allowed, free }| Room { allowed, free });
            let shortage = Shortage { tag, requested, room, memory: memory(holders) };
            return Some((at.min(now), ProbeEvent::Shortage(shortage)));
        }
        Message::Recovered { tag } => ProbeEvent::Recovered { tag },
        Message::Ready { question, traceparent } => {
            // No job has the id 0, so it is told to go on.
            let job = trace_context::parse(&traceparent).map_or(SpanId(0), |parent| parent.span);
            ProbeEvent::Guard(GuardEvent::Ready { question, job, body_bytes: None })
        }
        Message::Room { device, reach, limit, short } => ProbeEvent::Guard(GuardEvent::Room {
            device: name(device),
            reach,
            limit,
            short: short.map(failed_allocation),
        }),
        Message::Settled { question, is_granted } => {
            ProbeEvent::Guard(GuardEvent::Settled { question, is_granted })
        }
        Message::Gaps { bytes } => ProbeEvent::Guard(GuardEvent::Gaps { bytes }),
        Message::Cost { overhead, error } => {
            let share = |figure: f64| (0.0..=MAX_SHARE).contains(&figure).then_some(figure);
            ProbeEvent::Cost { overhead: share(overhead)?, error: error.and_then(share) }
        }
        Message::Collected => ProbeEvent::Guard(GuardEvent::Collected),
        Message::Activity { device, kernels, copies } | Message::Forecast { device, kernels, copies } => {
            let convert = |operations: Vec<wire::Operation>| {
                let each =
                    operations.into_iter().map(|wire::Operation { tag, detail, launched, start, end }| {
                        let ran = Window::new(start.min(now), end.min(now));
                        Operation { tag, detail, launched: launched.min(ran.start), ran }
                    });
                each.collect()
            };
            ProbeEvent::Activity(Activity {
                device: name(device),
                kernels: convert(kernels),
                copies: convert(copies),
                is_forecast,
            })
        }
    };
    Some((now, event))
}

fn failed_allocation(
    wire::Short { question, tag, requested, hindrance, is_from_driver }: wire::Short,
) -> Short {
    let hindrance = hindrance.map(|hindrance| match hindrance {
        wire::Hindrance::Gil => Hindrance::Gil,
        wire::Hindrance::EventLoop => Hindrance::EventLoop,
        wire::Hindrance::GraphCapture => Hindrance::GraphCapture,
    });
    Short { question, tag, requested, hindrance, is_from_driver }
}

fn memory(wire::Memory { device, capacity, pool, driver_bytes, shares }: wire::Memory) -> Memory {
    let pool = pool.map(|wire::Pool { allocated, reserved, most_allocated, most_reserved }| Pool {
        allocated,
        reserved,
        most_allocated,
        most_reserved,
    });
    let shares =
        shares.into_iter().map(|wire::Share { tag, held, weights, peak }| Share { tag, held, weights, peak });
    Memory { device: name(device), capacity, pool, driver_bytes, shares: shares.collect() }
}

fn hook_event(what: What, at: Nanos, salt: &Salt) -> Option<ProbeEvent> {
    let member = |caller: Caller| Member {
        traceparent: caller.traceparent.as_deref().and_then(trace_context::parse),
        session: caller.session.map(|session| salt.digest(&session)),
        user: caller.user.map(name),
        queued_at: caller.queued_at,
        slot: caller.slot.map(|slot| salt.digest(&slot)),
        connection: caller.connection.as_deref().and_then(trace_context::parse).map(|socket| socket.span),
    };
    Some(match what {
        What::StageOption { name: stage, target, has_run } => {
            ProbeEvent::StageOption { name: name(stage), target: name(target), has_run }
        }
        What::Answered { tag } => ProbeEvent::Answered { tag },
        What::Input { tag, size } => ProbeEvent::Input { tag, size },
        What::Raised { tag, messages } => {
            // Each begins with its exception's class.
            let read = |message: &String| {
                Some((failure::read(message.as_bytes())?, is_about_input(message.split(": ").next()?)))
            };
            // The original has the figures, which a wrapping exception may have dropped.
            let told = messages.iter().filter_map(read);
            let (failure, is_quoted) =
                told.reduce(|outer, inner| if inner.0.kind == outer.0.kind { inner } else { outer })?;
            ProbeEvent::Raised { tag, failure, is_quoted }
        }
        What::Queued { member: caller, name: function, event, refused, purpose } => {
            let ticket = event.map(|event| salt.digest(&event));
            ProbeEvent::Queued {
                member: member(caller),
                name: name(function),
                ticket,
                refused,
                purpose: clipped(purpose),
            }
        }
        What::Prompted { member: caller } => ProbeEvent::Prompted { member: member(caller) },
        What::Withdrawn { member: caller } => ProbeEvent::Withdrawn { member: member(caller) },
        What::Began { tag, name: function, kind, members, purpose } => {
            let members = members.into_iter().take(MAX_BATCH).map(member).collect();
            ProbeEvent::Began { tag, name: name(function), kind, members, purpose: clipped(purpose) }
        }
        What::Called { tag, name: function, purpose } => {
            ProbeEvent::Called { tag, name: name(function), purpose: clipped(purpose) }
        }
        What::Machinery { traceparent } => {
            ProbeEvent::Machinery { exchange: trace_context::parse(&traceparent)?.span }
        }
        What::Threw { tag, phase, origin: Origin { error_type, file, line } } => {
            let file = file.map(|file| clip(&file, MAX_TEXT_BYTES));
            ProbeEvent::Threw { tag, phase, origin: Origin { error_type: name(error_type), file, line } }
        }
        What::Phase { tag, phase, start } => {
            ProbeEvent::Phase { tag, phase, window: Window::new(start.min(at), at) }
        }
        What::Stage { tag, parent, name: stage, start } => {
            ProbeEvent::Stage { tag, parent, name: name(stage), window: Window::new(start.min(at), at) }
        }
        What::Step { tag, members, engine, sequences } => {
            ProbeEvent::Step { tag, members, engine, sequences }
        }
        What::Blocked { tag, is_blocked } => ProbeEvent::Guard(GuardEvent::Blocked { tag, is_blocked }),
        What::Submitted { tag, key } => ProbeEvent::Submitted { tag, key },
        What::Waited { tag, behind } => {
            let turns = behind
                .into_iter()
                .map(|(other, start, end)| (other, Window::new(start.min(at), end.min(at))));
            ProbeEvent::Waited { tag, behind: turns.take(MAX_BATCH).collect() }
        }
        What::Stints { tag, stints } => {
            ProbeEvent::Stints { tag, stints: stints.into_iter().take(MAX_STINTS).collect() }
        }
        What::Ended { tag, outcome, error_type, route, host } => {
            ProbeEvent::Ended { tag, outcome, error_type: error_type.map(name), route: route.map(name), host }
        }
    })
}
