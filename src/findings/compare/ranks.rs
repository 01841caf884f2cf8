//! The Mann-Whitney test. It assumes no shape for the values, and one outlier moves it by one rank.

/// Up to this many values in all, every way to deal them out is counted.
const MAX_EXACT: usize = 60;

/// How often chance alone would set two samples at least this far apart, either way. Neither is empty.
pub fn p_value(a: &[f64], b: &[f64]) -> f64 {
    let mut all: Vec<_> = a.iter().map(|x| (*x, true)).chain(b.iter().map(|x| (*x, false))).collect();
    all.sort_by(|x, y| x.0.total_cmp(&y.0));
    // Ties share the mean of their ranks. Doubled, that is a whole number.
    let (mut ranks, mut sum_of_a) = (Vec::with_capacity(all.len()), 0);
    for tied in all.chunk_by(|x, y| x.0 == y.0) {
        let rank = 2 * ranks.len() + tied.len() + 1;
        sum_of_a += rank * tied.iter().filter(|(_, is_a)| *is_a).count();
        ranks.extend(std::iter::repeat_n(rank, tied.len()));
    }
    let distance = sum_of_a.abs_diff(a.len() * (all.len() + 1));
    match distance {
        0 => 1.0,
        _ if all.len() <= MAX_EXACT => exact(&ranks, a.len(), distance),
        _ => approximate(&ranks, a.len(), distance),
    }
}

fn exact(ranks: &[usize], count: usize, distance: usize) -> f64 {
    let most: usize = ranks.iter().sum();
    // The ways to choose so many of the ranks, by their sum.
    let mut ways = vec![vec![0.0; most + 1]; count + 1];
    ways[0][0] = 1.0;
    for rank in ranks {
        for chosen in (1..=count).rev() {
            for sum in *rank..=most {
                ways[chosen][sum] += ways[chosen - 1][sum - rank];
            }
        }
    }
    let expected = count * (ranks.len() + 1);
    let as_far = ways[count].iter().enumerate().filter(|(sum, _)| sum.abs_diff(expected) >= distance);
    as_far.map(|(_, ways)| ways).sum::<f64>() / ways[count].iter().sum::<f64>()
}

/// By the normal distribution, corrected for ties and for continuity.
fn approximate(ranks: &[usize], count: usize, distance: usize) -> f64 {
    let (all, count) = (ranks.len() as f64, count as f64);
    let squares: f64 = ranks.iter().map(|rank| (*rank as f64 - all - 1.0).powi(2)).sum();
    let deviation = (count * (all - count) / (all * (all - 1.0)) * squares).sqrt();
    normal_tails((distance - 1) as f64 / deviation).min(1.0)
}

/// Formula 7.1.26 of Abramowitz and Stegun, which is within 0.0000002.
fn normal_tails(z: f64) -> f64 {
    let x = z / std::f64::consts::SQRT_2;
    let t = 1.0 / (1.0 + 0.327_591_1 * x);
    let terms = [1.061_405_429, -1.453_152_027, 1.421_413_741, -0.284_496_736, 0.254_829_592];
    terms.iter().fold(0.0, |sum, term| (sum + term) * t) * (-x * x).exp()
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn run(from: u32, count: u32) -> Vec<f64> {
        (from..from + count).map(f64::from).collect()
    }

    #[test]
    fn samples_that_do_not_overlap_are_two_of_all_deals() {
        assert!((p_value(&run(0, 5), &run(10, 5)) - 2.0 / 252.0).abs() < 1e-12);
        assert!((p_value(&[7.0; 3], &[2.0; 4]) - 1.0 / 35.0).abs() < 1e-12);
    }

    #[test]
    fn equal_values_are_no_difference() {
        assert_eq!([p_value(&[3.0; 5], &[3.0; 9]), p_value(&[3.0; 500], &[3.0; 90])], [1.0, 1.0]);
    }

    /// The figures are those of SciPy's `mannwhitneyu`.
    #[test]
    fn it_agrees_with_another_implementation() {
        let shifted: Vec<_> = run(3, 12).iter().map(|x| x + 0.5).collect();
        assert!((p_value(&run(0, 10), &shifted) - 0.008956987).abs() < 1e-6);
        assert!((p_value(&run(0, 50), &run(5, 60)) - 0.003458327).abs() < 1e-6);
    }

    #[test]
    fn noise_with_a_long_tail_stands_out_once_in_a_hundred() {
        let mut random = StdRng::seed_from_u64(1);
        for count in [8, 40] {
            let mut sample =
                || (0..count).map(|_| (10.0 / random.random::<f64>()).round()).collect::<Vec<_>>();
            let alarms = (0..2000).filter(|_| p_value(&sample(), &sample()) < 0.01).count();
            assert!((5..=32).contains(&alarms), "{alarms} of 2000, with {count} a side");
        }
    }
}
