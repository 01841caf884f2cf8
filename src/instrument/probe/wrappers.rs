//! The functions that stand in for the driver's launches. `tap` says why, and puts them in place.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::Ordering;

use cudarc::driver::result::ctx;

use crate::notes::Note;
use crate::os::{self, contained};
use crate::session::Session;
use crate::shapes::{self, Dimensions, Shape};
use crate::tap::{self, PASSING, Passing};

type Pointer = *mut c_void;
type Launch =
    unsafe extern "C" fn(Pointer, u32, u32, u32, u32, u32, u32, u32, Pointer, Pointer, Pointer) -> u32;
type LaunchWithConfig = unsafe extern "C" fn(Pointer, Pointer, Pointer, Pointer) -> u32;

/// One launch in so many is timed. It is a prime, so that it falls on each kernel of a model's layer in turn.
const TIMED_EVERY: u32 = 61;

thread_local! {
    static LAUNCHES: Cell<u32> = const { Cell::new(0) };
}

/// In the order of `tap::IDS`.
pub fn addresses() -> [usize; 4] {
    let ([plain, per_thread], [with_config, with_config_per_thread]): ([Launch; 2], [LaunchWithConfig; 2]) =
        ([launch::<0>, launch::<1>], [launch_with_config::<2>, launch_with_config::<3>]);
    [plain as usize, per_thread as usize, with_config as usize, with_config_per_thread as usize]
}

unsafe extern "C" fn launch<const INDEX: usize>(
    function: Pointer,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
    stream: Pointer,
    arguments: Pointer,
    extra: Pointer,
) -> u32 {
    let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
    let shape = |context| shapes::of_kernel(context, function.addr(), Dimensions { grid, block });
    // SAFETY: the original has this signature, and gets the app's own arguments.
    pass_on(shape, || unsafe {
        let original = std::mem::transmute::<usize, Launch>(tap::original(INDEX));
        original(
            function,
            grid_x,
            grid_y,
            grid_z,
            block_x,
            block_y,
            block_z,
            shared_bytes,
            stream,
            arguments,
            extra,
        )
    })
}

unsafe extern "C" fn launch_with_config<const INDEX: usize>(
    config: Pointer,
    function: Pointer,
    arguments: Pointer,
    extra: Pointer,
) -> u32 {
    // SAFETY: the original has this signature, and gets the app's own arguments.
    pass_on(
        |context| shapes::of_chosen_kernel(context, function.addr()),
        || unsafe {
            std::mem::transmute::<usize, LaunchWithConfig>(tap::original(INDEX))(
                config, function, arguments, extra,
            )
        },
    )
}

/// Notes the launch, unless CUPTI's callback will.
fn pass_on(shape_in: impl FnOnce(usize) -> Shape, launch: impl FnOnce() -> u32) -> u32 {
    let session = Session::get().filter(|session| session.forecasting.is_allowed());
    let is_timed = LAUNCHES.replace((LAUNCHES.get() + 1) % TIMED_EVERY) == 0;
    let timed_from = is_timed.then(os::now);
    let _under_way = session.map(|session| session.tap.begin_launch());
    contained(|| {
        let session = session?;
        let shape = shape_in(ctx::get_current().ok().flatten().map_or(0, |context| context.addr()));
        let is_alone = session.tap.is_alone.load(Ordering::SeqCst);
        let forecast = is_alone.then(|| session.forecast_or_trace(Some(shape))).flatten();
        forecast.inspect(|_| session.note_unseen_launch(shape, forecast));
        PASSING.set(Some(if forecast.is_some() { Passing::Noted } else { Passing::ToNote(shape) }));
        Some(())
    });
    let status = launch();
    if let Some((session, at)) = session.zip(timed_from) {
        session.outbox.note(Note::Timed { at, nanos: os::now() - at });
    }
    // Another thread was switching the callbacks on, and they came too late for this launch.
    if let (Some(Passing::ToNote(shape)), Some(session), 0) = (PASSING.take(), session, status) {
        contained(|| {
            session.note_unseen_launch(shape, session.forecasting.forecast(shape));
            Some(())
        });
    }
    status
}
