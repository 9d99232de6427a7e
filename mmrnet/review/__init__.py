"""The local web page on which a person checks each patient, and corrects what will be read.

The server reads no study itself. `preparation` has worker processes run `reading`, which leaves
`records`, volumes and pictures in the `store`. `gallery` puts those together with the corrections
and a run's `scores`, `routes` serves the result, and the files in `static` show it.
"""
