"""Which ops should be stored, and which replayed?"""
