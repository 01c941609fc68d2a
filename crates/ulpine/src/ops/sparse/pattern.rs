//! Where a matrix's entries lie: as they were given, and compressed along either axis once that is needed.

use std::sync::OnceLock;

use super::Rows;
use super::rows::require_planning_allowed;
use crate::array::RawArray;
use crate::device::library::once_found;
use crate::ops::indices::{expand, gather, group};
use crate::{Device, Result};

/// A checked structure. Axis 0 numbers its rows, and axis 1 its columns.
pub(super) struct Pattern {
    pub shape: [usize; 2],
    /// Each entry's row and column, if the entries were not given as compressed rows.
    coordinates: Option<[RawArray; 2]>,
    along: [OnceLock<Compressed>; 2],
}

/// The entries grouped by one axis.
pub(super) struct Compressed {
    pub rows: Rows,
    /// Each entry's position in the order given, unless this is that order.
    pub origins: Option<RawArray>,
}

impl Pattern {
    pub(super) fn of_rows(shape: [usize; 2], rows: Rows) -> Pattern {
        Pattern { shape, coordinates: None, along: [Compressed { rows, origins: None }.into(), OnceLock::new()] }
    }

    pub(super) fn of_coordinates(shape: [usize; 2], coordinates: [RawArray; 2]) -> Pattern {
        Pattern { shape, coordinates: Some(coordinates), along: Default::default() }
    }

    /// The entries as they were given: compressed rows, or else coordinates.
    fn given(&self) -> Result<&Rows, &[RawArray; 2]> {
        match (&self.coordinates, self.along[0].get()) {
            (Some(coordinates), _) => Err(coordinates),
            (None, Some(compressed)) => Ok(&compressed.rows),
            (None, None) => unreachable!("a pattern is made from rows or from coordinates"),
        }
    }

    /// The two arrays of indices that were given, and whether the first holds offsets.
    pub(super) fn given_indices(&self) -> ([&RawArray; 2], bool) {
        self.given()
            .map_or_else(|[rows, columns]| ([rows, columns], false), |rows| ([&rows.offsets, &rows.indices], true))
    }

    /// Each entry's row and column, in the order given.
    pub(super) fn coordinates(&self, device: &Device) -> Result<[RawArray; 2]> {
        match self.given() {
            Ok(rows) => Ok([expand(device, &rows.offsets, rows.entries())?, rows.indices.clone()]),
            Err(coordinates) => Ok(coordinates.clone()),
        }
    }

    /// The entries grouped by `axis`. Unless they were given that way, each group is sorted by the other axis.
    pub(super) fn along(&self, axis: usize, device: &Device) -> Result<&Compressed> {
        once_found(&self.along[axis], || {
            require_planning_allowed(device)?;
            let coordinates = self.coordinates(device)?;
            let (major, minor) = (&coordinates[axis], &coordinates[1 - axis]);
            let groups = if self.coordinates.is_some() {
                let by_minor = group(device, minor, self.shape[1 - axis], None)?.members;
                group(device, &gather(device, major, &by_minor)?, self.shape[axis], Some(&by_minor))?
            } else {
                group(device, major, self.shape[axis], None)?
            };
            let rows = Rows::new(groups.offsets, gather(device, minor, &groups.members)?);
            Ok(Compressed { rows, origins: Some(groups.members) })
        })
    }

    /// The memory of the kernels' plans, without that of the compressed forms themselves.
    pub(super) fn plan_bytes(&self) -> usize {
        self.along.iter().filter_map(OnceLock::get).map(|compressed| compressed.rows.plan_bytes()).sum()
    }
}
