//! Times the workloads that `bench/README.md` defines, after checking their first three values.
//! Prints one line of JSON for each, run eagerly and traced. Under `mpirun`, each rank takes a
//! whole batch.

mod models;
mod source;

use std::error::Error;
use std::time::{Duration, Instant};

use clap::Parser;
use tapeflow as tf;
use tapeflow::distribute::{Reduction, Strategy};

use models::{Step, WORKLOADS, Workload};

#[derive(Parser)]
struct Options {
    /// The workloads to run [default: all but the large ones]
    #[arg(value_parser = WORKLOADS.map(|workload| workload.name))]
    workloads: Vec<String>,
    /// Where to run: cpu, gpu, or gpu:N. An op that falls back from a GPU is an error.
    #[arg(long, default_value_t)]
    device: tf::Device,
    /// Threads for each op [default: all cores]
    #[arg(long)]
    threads: Option<usize>,
    /// The least time to measure for
    #[arg(long, default_value_t = 1500)]
    milliseconds: u64,
    /// Time only the traced step
    #[arg(long)]
    traced: bool,
    /// Time only the loss and its gradients, with the tape in a traced function and around one
    #[arg(long, conflicts_with = "traced")]
    gradients: bool,
    /// Also print where a traced step spends its time, to stderr
    #[arg(long)]
    profile: bool,
    /// Passed by `cargo bench`. Without it, the values are checked and nothing is timed.
    #[arg(long)]
    bench: bool,
}

/// One workload, run one way.
struct Contestant {
    peer: &'static str,
    is_eager: bool,
    step: Step,
    /// The milliseconds of each step.
    times: Vec<f64>,
    /// Those of the first, which traces and compiles.
    first: f64,
}

impl Contestant {
    fn run(&self) -> tf::Result<f32> {
        if self.is_eager { tf::run_functions_eagerly(&self.step) } else { (self.step)() }
    }

    /// The first three values, if they are the reference's.
    fn check(&mut self, workload: Workload) -> Result<[f32; 3], Box<dyn Error>> {
        let (start, value) = (Instant::now(), self.run()?);
        self.first = start.elapsed().as_secs_f64() * 1e3;
        let (values, Workload { name, reference, .. }) =
            ([value, self.run()?, self.run()?], workload);
        let is_close =
            |(value, reference): (&f32, f32)| (value - reference).abs() <= 1e-3 * reference.abs();
        if !values.iter().zip(reference).all(is_close) {
            return Err(
                format!("{name} gave {values:?} in {}, not {reference:?}", self.peer).into()
            );
        }
        Ok(values)
    }

    /// Times steps for `turn`, and at least one.
    fn time(&mut self, turn: Duration) -> tf::Result<()> {
        let start = Instant::now();
        loop {
            let before = Instant::now();
            self.run()?;
            self.times.push(before.elapsed().as_secs_f64() * 1e3);
            if has_passed(start, turn)? {
                return Ok(());
            }
        }
    }
}

/// Whether `time` has passed on any rank, since all must take the same steps.
fn has_passed(start: Instant, time: Duration) -> tf::Result<bool> {
    let own = i32::from(start.elapsed() >= time);
    Ok(Strategy::current().all_reduce(own, Reduction::Sum).scalar::<i32>()? > 0)
}

/// Gives each contestant `time`, in short turns, so that both meet the same noise.
fn race(contestants: &mut [Contestant], time: Duration) -> tf::Result<()> {
    contestants.iter_mut().for_each(|contestant| contestant.times.clear());
    let start = Instant::now();
    while contestants[0].times.len() < 5 || !has_passed(start, contestants.len() as u32 * time)? {
        contestants
            .iter_mut()
            .try_for_each(|contestant| contestant.time(Duration::from_millis(50)))?;
    }
    Ok(())
}

fn measure(workload: Workload, options: &Options) -> Result<(), Box<dyn Error>> {
    let contestant =
        |peer, is_eager, step| Contestant { peer, is_eager, step, times: Vec::new(), first: 0.0 };
    let (iteration, mut reference, mut contestants) =
        ((workload.build)()?, workload.reference, Vec::new());
    if options.gradients {
        let Some([inside, around]) = iteration.gradients else { return Ok(()) };
        contestants.extend([
            contestant("tape-inside", false, inside),
            contestant("tape-around", false, around),
        ]);
        reference = [reference[0]; 3];
    } else {
        if !options.traced {
            contestants.push(contestant("tapeflow-eager", true, (workload.build)()?.step));
        }
        contestants.push(contestant("tapeflow-traced", false, iteration.step));
    }
    let values = contestants.iter_mut().map(|own| own.check(Workload { reference, ..workload }));
    let values = values.collect::<Result<Vec<_>, _>>()?;
    if options.bench {
        race(&mut contestants, Duration::from_millis(300))?;
        race(&mut contestants, Duration::from_millis(options.milliseconds))?;
    }
    if let Some(traced) = contestants.last().filter(|_| options.profile) {
        let (value, profile) = tf::profiler::profile(|| traced.run());
        value?;
        eprintln!("{}\n{profile}", workload.name);
    }
    for (Contestant { peer, mut times, first, .. }, values) in contestants.into_iter().zip(values) {
        times.sort_by(f64::total_cmp);
        let fields = match (times.first(), times.len()) {
            (None, _) => format!(r#""values": {values:?}"#),
            (Some(least), steps) => {
                let median = format!(r#""median_ms": {:.4}"#, times[steps / 2]);
                format!(
                    r#"{median}, "min_ms": {least:.4}, "first_ms": {first:.1}, "steps": {steps}"#
                )
            }
        };
        if Strategy::current().is_chief() {
            println!(r#"{{"peer": "{peer}", "workload": "{}", {fields}}}"#, workload.name);
        }
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let options = Options::parse();
    tf::distribute::run(|_| {
        tf::config::set_num_threads(options.threads.unwrap_or_else(tf::config::num_threads));
        let is_chosen = |workload: &Workload| match &options.workloads[..] {
            [] => !workload.name.ends_with("-large"),
            names => names.iter().any(|name| name == workload.name),
        };
        let mut chosen = WORKLOADS.into_iter().filter(is_chosen);
        let run = || Ok(chosen.try_for_each(|workload| measure(workload, &options)));
        tf::config::with_strict_placement(|| tf::device(options.device, run))?
    })
}
