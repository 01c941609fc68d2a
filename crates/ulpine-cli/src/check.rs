//! `ulpine check`.

use std::ffi::OsString;
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{env, thread};

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use ulpine::Device;
use ulpine_check::{Case, Coverage, Manifest, Outcome, Record, Supervisor, Tally};

use crate::options::DeviceOption;
use crate::output::{Failure, Result, write_file};

#[derive(Args)]
pub(crate) struct Check {
    /// Run only the cases whose names contain one of these, in any capitalisation
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,

    #[command(flatten)]
    device: DeviceOption,

    /// Skip the cases that this disable manifest names for the device
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,

    /// Run the disabled cases too, and list those that now pass; the others still count as skipped
    #[arg(long, requires = "manifest")]
    run_disabled: bool,

    /// Give every case every kernel that can serve it, not only the best of each family
    #[arg(long)]
    exhaustive: bool,

    /// Give the cases the smaller inputs that they have on the simulator, for a slow device or a race checker
    #[arg(long)]
    small: bool,

    /// Write a JUnit XML report to this file
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,

    /// Take only every Nth of the chosen cases, from the Kth, so that N runs share the work
    #[arg(long, value_name = "K/N", default_value = "1/1", value_parser = parse_shard)]
    shard: (usize, usize),

    /// List the cases, and run none
    #[arg(long)]
    list: bool,

    /// Print the cases that pass too, with their times
    #[arg(short, long)]
    verbose: bool,

    /// How many cases run at once [default: the number of cores]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZero<usize>>,

    /// Fail a case that runs for longer than this
    #[arg(long, value_name = "SECONDS", default_value = "300")]
    timeout: NonZero<u32>,

    /// Run the cases that another `ulpine check` names on standard input
    #[arg(long, hide = true)]
    worker: bool,
}

fn parse_shard(text: &str) -> std::result::Result<(usize, usize), &'static str> {
    let numbers = text.split_once('/').and_then(|(k, n)| k.trim().parse().ok().zip(n.trim().parse().ok()));
    numbers.filter(|(k, n)| (1..=*n).contains(k)).ok_or("expected K/N, with K from 1 to N")
}

impl Check {
    pub(crate) fn run(self, launcher: &[OsString]) -> Result {
        let cases =
            Vec::from_iter(ulpine_check::cases().into_iter().map(|case| if self.small { case.small() } else { case }));
        if self.worker {
            return Ok(ulpine_check::serve(&cases)?);
        }
        let manifest = self.manifest.as_ref().map(|path| Manifest::read(path, &cases)).transpose()?.unwrap_or_default();
        let chosen = self.choose(&cases)?;
        if self.list {
            chosen.iter().for_each(|case| say!("{}", case.name()));
            return Ok(());
        }

        let device = self.device.open()?;
        let mut records = self.run_cases(&chosen, &device, &manifest, launcher)?;
        records.sort_by_cached_key(|record| chosen.iter().position(|case| case.name() == record.name));
        for record in records.iter().filter(|record| record.outcome == Outcome::Passed) {
            if let Some(line) = manifest.disabling_line(&record.name, &device) {
                say!("NOW PASSES  {}: disabled by line {line} of the manifest", record.name);
            }
        }
        let tally = Tally::of(&records);
        say!("{tally}");
        if let Some(path) = &self.junit {
            write_file(path, ulpine_check::junit(device.name(), &records)?.as_bytes())?;
        }
        if tally.failed == 0 { Ok(()) } else { Err(Failure::Reported) }
    }

    fn choose<'a>(&self, cases: &'a [Case]) -> Result<Vec<&'a Case>> {
        let matches = |case: &Case, filter: &String| case.name().to_lowercase().contains(&filter.trim().to_lowercase());
        if let Some(filter) = self.filters.iter().find(|filter| !cases.iter().any(|case| matches(case, filter))) {
            return Err(format!("the filter {filter:?} matches no case; `ulpine check --list` names them").into());
        }
        let wanted = |case: &&Case| self.filters.is_empty() || self.filters.iter().any(|filter| matches(case, filter));
        let (first, shards) = self.shard;
        Ok(cases.iter().filter(wanted).skip(first - 1).step_by(shards).collect())
    }

    fn run_cases(
        &self,
        cases: &[&Case],
        device: &Device,
        manifest: &Manifest,
        launcher: &[OsString],
    ) -> Result<Vec<Record>> {
        let style = ProgressStyle::with_template("{bar:40} {pos}/{len} {elapsed} {wide_msg}")?;
        let bar = ProgressBar::new(cases.len() as u64).with_style(style);
        let disabled = |name: &str| {
            manifest.disabling_line(name, device).map(|line| format!("disabled by line {line} of the manifest"))
        };
        let records = Mutex::new(Vec::new());
        let report = |mut record: Record| {
            if let (Outcome::Failed(cause) | Outcome::Faulted(cause), Some(disabled)) =
                (&record.outcome, disabled(&record.name))
            {
                record.outcome = Outcome::Skipped(format!("{disabled}, and still fails: {cause}"));
            }
            bar.suspend(|| self.print(&record));
            bar.set_message(record.name.clone());
            bar.inc(1);
            records.lock().unwrap_or_else(PoisonError::into_inner).push(record);
        };

        let mut names = Vec::new();
        for (case, name) in cases.iter().map(|case| (case, case.name())) {
            match case.unmet_need(device).or_else(|| disabled(name).filter(|_| !self.run_disabled)) {
                Some(why) => report(Record { name: name.into(), outcome: Outcome::Skipped(why), time: Duration::ZERO }),
                None => names.push(name),
            }
        }
        let result = self.supervisor(device, launcher)?.run(&names, &report);
        bar.finish_and_clear();
        result?;
        Ok(records.into_inner().unwrap_or_else(PoisonError::into_inner))
    }

    fn supervisor(&self, device: &Device, launcher: &[OsString]) -> Result<Supervisor> {
        let (program, before) = match launcher {
            [program, before @ ..] => (program.clone(), before),
            [] => (env::current_exe().map_err(|error| format!("cannot find this program: {error}"))?.into(), launcher),
        };
        let own = ["check", "--worker"].into_iter().chain(self.small.then_some("--small"));
        Ok(Supervisor {
            program,
            arguments: before.iter().cloned().chain(own.map(OsString::from)).collect(),
            device: device.name().into(),
            coverage: if self.exhaustive { Coverage::ALL } else { Coverage::Families },
            jobs: self.jobs.or_else(|| thread::available_parallelism().ok()).unwrap_or(NonZero::<usize>::MIN),
            timeout: Duration::from_secs(self.timeout.get().into()),
        })
    }

    fn print(&self, Record { name, outcome, time }: &Record) {
        match outcome {
            Outcome::Passed if self.verbose => say!("passed   {name} ({:.2} s)", time.as_secs_f64()),
            Outcome::Passed => {}
            Outcome::Skipped(reason) => say!("skipped  {name}: {reason}"),
            Outcome::Failed(message) => say!("FAILED   {name}: {message}"),
            Outcome::Faulted(message) => say!("FAULTED  {name}: {message}"),
        }
    }
}
