use crate::guard::Forecasts;
use crate::model::{Appetite, InputMeasure, Lesson};

fn audio(seconds: f64) -> InputMeasure {
    InputMeasure { audio_seconds: Some(seconds), bytes: Some(seconds as u64 * 1000) }
}

fn taught(lessons: &[(f64, u64, u64)]) -> Forecasts {
    let mut forecasts = Forecasts::default();
    for &(seconds, peak, holds) in lessons {
        forecasts.learn(Lesson {
            function: "f".into(),
            input: audio(seconds),
            appetite: Appetite { peak, holds },
        });
    }
    forecasts
}

#[test]
fn a_forecast_is_the_peak_of_the_next_larger_input_and_grows_with_the_square_past_the_last() {
    let forecasts = taught(&[(10.0, 100, 0), (20.0, 150, 0), (40.0, 400, 0)]);
    let peaks = [5.0, 19.0, 39.0, 60.0, 900.0].map(|seconds| forecasts.of("f", audio(seconds)).unwrap().peak);
    assert_eq!(peaks, [100, 150, 400, 900, 1600]);
    assert_eq!(forecasts.of("g", audio(5.0)), None);
}

#[test]
fn bytes_stand_in_for_a_length_and_the_largest_peak_for_both() {
    let forecasts = taught(&[(10.0, 100, 0), (40.0, 400, 0)]);
    let peak = |bytes| forecasts.of("f", InputMeasure { audio_seconds: None, bytes }).unwrap().peak;
    assert_eq!([peak(Some(9000)), peak(None)], [100, 400]);
}

#[test]
fn inputs_of_one_size_get_the_most_that_any_took() {
    let forecasts = taught(&[(100.0, 50, 0), (102.0, 700, 0), (99.0, 200, 0)]);
    assert_eq!(forecasts.of("f", audio(99.0)).unwrap().peak, 700);
}

#[test]
fn what_is_held_goes_by_the_large_jobs() {
    let forecasts = taught(&[(1.0, 10, 9), (20.0, 200, 100), (40.0, 400, 0)]);
    assert_eq!(forecasts.of("f", audio(40.0)), Some(Appetite { peak: 400, holds: 200 }));
}

#[test]
fn a_suspect_needs_the_whole_card_only_until_its_first_lesson() {
    let mut forecasts = taught(&[(10.0, 100, 0)]);
    ["f", "g"]
        .into_iter()
        .for_each(|function| forecasts.suspect(function.into(), Appetite { peak: 80, holds: 0 }));
    assert_eq!(["f", "g"].map(|function| forecasts.of(function, audio(5.0)).unwrap().peak), [100, u64::MAX]);
}

#[test]
fn what_a_waiting_job_holds_counts_for_the_next_at_once() {
    let mut forecasts = taught(&[(10.0, 100, 0), (5.0, 40, 0)]);
    forecasts.suspect("f".into(), Appetite { peak: 10, holds: 9 });
    assert_eq!(forecasts.of("f", audio(5.0)), Some(Appetite { peak: 40, holds: 0 }));
    (0..1000).for_each(|_| forecasts.suspect("f".into(), Appetite { peak: 80, holds: 40 }));
    assert_eq!(forecasts.of("f", audio(5.0)), Some(Appetite { peak: 40, holds: 20 }));
}
