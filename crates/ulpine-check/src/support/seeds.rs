//! The seeds of a search: a few by default, and any number on request.

use std::env;
use std::ops::Range;

use super::Random;
use crate::{Checked, Stop};

const VARIABLE: &str = "ULPINE_SEEDS";

/// Checks `property` for each of the `usual` seeds, or for those that `ULPINE_SEEDS=FIRST..END` names.
pub fn for_each_seed(usual: Range<u64>, mut property: impl FnMut(&mut Random) -> Checked) -> Checked {
    let mut seeds = match env::var_os(VARIABLE).filter(|text| !text.is_empty()) {
        Some(text) => text.to_str().and_then(parse).ok_or_else(|| {
            Stop::failed(format_args!("{VARIABLE} is {text:?}; expected a range of seeds, such as 0..1000"))
        })?,
        None => usual,
    };
    seeds.try_for_each(|seed| property(&mut Random::new(seed)).map_err(|stop| stop.at(format_args!("seed {seed}"))))
}

fn parse(text: &str) -> Option<Range<u64>> {
    let (first, end) = text.split_once("..")?;
    Some(first.trim().parse().ok()?..end.trim().parse().ok()?).filter(|seeds| !seeds.is_empty())
}
