//! What every operation does at the edges of memory: where its arrays end, and when none is left.

mod fences;
mod rations;

use crate::Suite;

pub(super) fn declare(suite: &mut Suite) {
    fences::declare(suite);
    rations::declare(suite);
}
