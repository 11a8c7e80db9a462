//! Finds the four rates of the Lotka-Volterra equations from noisy counts of hares and lynxes.
//!
//! L-BFGS minimises the misfit, whose gradient goes back through the ODE solver. The whole search
//! is one traced function.

use tapeflow::solvers::{DormandPrince, Lbfgs};
use tapeflow::{self as tf, DType, Tensor, s};

/// Hares' births, hares eaten, lynxes' deaths, and lynxes' births.
const RATES: [f64; 4] = [1.1, 0.4, 0.9, 0.1];

/// Both populations at each half year of eight.
fn populations(rates: &Tensor) -> tf::Result<Tensor> {
    let [births, eaten, deaths, fed] = [0, 1, 2, 3].map(|rate| rates.slice(s![rate]));
    let equation = |_: &Tensor, y: &Tensor| {
        let (hares, lynxes) = (y.slice(s![0]), y.slice(s![1]));
        Ok(y * tf::stack([&births - &eaten * lynxes, &fed * hares - &deaths], 0))
    };
    DormandPrince::default().solve(equation, [10.0, 5.0], tf::linspace(0.0, 8.0, 17))
}

/// The rates that fit `counts` best, and the number of iterations.
fn fit(counts: Tensor) -> tf::Result<(Tensor, Tensor)> {
    // The search is over logarithms, so that the rates stay positive.
    let misfit = |log_rates: Tensor| {
        let ratios = populations(&tf::exp(log_rates))? / &counts;
        Ok(tf::reduce_mean(tf::square(tf::log(ratios)), ..))
    };
    let guess = tf::log([1.0, 0.25, 1.0, 0.15]);
    let found = Lbfgs::default().tolerance(1e-5).minimize(misfit, guess)?;
    Ok((tf::exp(found.position), found.iterations))
}

/// The true populations, each counted wrongly by a few per cent.
fn counts() -> tf::Result<Tensor> {
    let noise = tf::random::stateless_normal([17, 2], [1, 2], 0, 0.03, DType::F64);
    Ok(populations(&tf::constant(RATES))? * tf::exp(noise))
}

fn main() -> tf::Result<()> {
    let (rates, iterations) = tf::function(fit).call(counts()?)?;
    println!("rates of {rates:.3} after {iterations} iterations; the true ones are {RATES:?}");
    Ok(())
}

#[test]
fn the_rates_are_found_to_within_the_noise() -> tf::Result<()> {
    let (rates, _) = tf::function(fit).call(counts()?)?;
    tf::debugging::assert_near(rates / RATES, 1.0, 0.05, "the rates")
}
